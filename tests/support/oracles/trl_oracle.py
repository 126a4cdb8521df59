"""What each objective should give: the losses of TRL's own trainers, with each step as one batch on one rank."""

import torch
import trl
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl.experimental import cpo, gkd, orpo

from support.preferences import steps_of

# The trainers tokenize a data set as they are built. The batches are then made from token ids.
_TEXTS = {"prompt": ["a", "b"], "chosen": [" c", " d"], "rejected": [" e", " f"]}


def _language_model(folder):
    if not (folder / "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(folder)
    from peft import PeftConfig

    base = AutoModelForCausalLM.from_pretrained(PeftConfig.from_pretrained(folder).base_model_name_or_path)
    return PeftModel.from_pretrained(base, folder, is_trainable=True)


def _trainer(kind, config, folder, scratch, model=None, columns=_TEXTS, extra=None, **settings):
    arguments = config(
        str(scratch), bf16=False, use_cpu=True, gradient_checkpointing=False, report_to=[], **settings
    )
    return kind(
        model=model or _language_model(folder),
        args=arguments,
        train_dataset=Dataset.from_dict(columns),
        processing_class=AutoTokenizer.from_pretrained(folder),
        **extra or {},
    )


def _with_sequences(row):
    """A pair as TRL's experimental trainers hold it."""
    found = {}
    for side in ("chosen", "rejected"):
        ids = row["prompt_ids"] + row[f"{side}_ids"]
        labels = [-100] * len(row["prompt_ids"]) + row[f"{side}_ids"]
        found |= {
            f"{side}_input_ids": ids,
            f"{side}_attention_mask": [1] * len(ids),
            f"{side}_labels": labels,
        }
    return found


def dpo(folder, scratch, reference=None, **settings):
    extra = {"ref_model": _language_model(reference)} if reference else None
    trainer = _trainer(trl.DPOTrainer, trl.DPOConfig, folder, scratch, extra=extra, **settings)
    return trainer, trainer.data_collator


def kto(folder, scratch, **settings):
    columns = {"prompt": _TEXTS["prompt"], "completion": _TEXTS["chosen"], "label": [True, False]}
    trainer = _trainer(trl.KTOTrainer, trl.KTOConfig, folder, scratch, columns=columns, **settings)

    def collate(rows):
        return trainer.data_collator(
            [row | {"KL_completion_ids": rows[at - 1]["completion_ids"]} for at, row in enumerate(rows)]
        )

    return trainer, collate


def odds_ratio(folder, scratch, **settings):
    trainer = _trainer(
        orpo.ORPOTrainer, orpo.ORPOConfig, folder, scratch, remove_unused_columns=False, **settings
    )
    return trainer, lambda rows: trainer.data_collator(list(map(_with_sequences, rows)))


def simpo(folder, scratch, **settings):
    settings |= {"loss_type": "simpo", "cpo_alpha": 0.0, "remove_unused_columns": False}
    trainer = _trainer(cpo.CPOTrainer, cpo.CPOConfig, folder, scratch, **settings)
    return trainer, lambda rows: trainer.data_collator(list(map(_with_sequences, rows)))


def reward(folder, scratch):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    trainer = _trainer(trl.RewardTrainer, trl.RewardConfig, folder, scratch, model)

    def collate(rows):
        sides = ("chosen_ids", "rejected_ids")
        return trainer.data_collator(
            [row | {side: row["prompt_ids"] + row[side] for side in sides} for row in rows]
        )

    return trainer, collate


class _Distiller:
    """GKD's divergence. Its trainer never passes it a temperature, and adds no cross-entropy."""

    def __init__(self, folder, teacher, sft_weight, settings):
        self.model, self._teacher = _language_model(folder), _language_model(teacher)
        self._sft_weight, self._settings = sft_weight, settings

    def compute_loss(self, model, batch):
        own, taught = model(**batch), self._teacher(batch["input_ids"]).logits.detach()
        divergence = gkd.GKDTrainer.generalized_jsd_loss(
            own.logits[:, :-1], taught[:, :-1], batch["labels"][:, 1:], **self._settings
        )
        return divergence + self._sft_weight * own.loss


def distill(folder, scratch, teacher, sft_weight=0.0, **settings):
    def collate(rows):
        return {
            key: torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True, fill)
            for key, fill in (("input_ids", 0), ("labels", -100))
        }

    return _Distiller(folder, teacher, sft_weight, settings), collate


def train(trainer, collate, rows, rate):
    """Each step's loss and gradient norm under plain gradient descent, and TRL's metrics by its own names."""
    model = trainer.model.train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, found = torch.optim.SGD(trained, rate), {"loss": [], "grad_norm": []}
    for batch in steps_of(rows):
        loss = trainer.compute_loss(model, collate(batch))
        loss.backward()
        found["loss"].append(loss.item())
        found["grad_norm"].append(torch.nn.utils.clip_grad_norm_(trained, torch.inf).item())
        optimizer.step()
        optimizer.zero_grad()
    logged = getattr(trainer, "_metrics", None) or getattr(trainer, "_stored_metrics", {"train": {}})
    return dict(logged["train"]) | found
