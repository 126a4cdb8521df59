"""The models that the objectives' tests start from."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from support.tiny import make_model


def _saved(model, tokenizer_folder, folder):
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def models(tiny_llama, tmp_path_factory):
    """Folders by name: `full`, an `adapter` on it that is not zero, a `scorer`, and a larger `other` model."""
    folder = tmp_path_factory.mktemp("models")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = LoraConfig(
            r=16, lora_alpha=32, lora_dropout=0.2, target_modules="all-linear", init_lora_weights=False,
            task_type="CAUSAL_LM",
        )  # fmt: skip
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_llama), config)
        scorer = AutoModelForSequenceClassification.from_pretrained(tiny_llama, num_labels=1)
    return {
        "full": tiny_llama,
        "adapter": _saved(adapted, tiny_llama, folder / "adapter"),
        "scorer": _saved(scorer, tiny_llama, folder / "scorer"),
        "other": make_model(folder / "other", seed=1, hidden_size=48, num_hidden_layers=3),
    }
