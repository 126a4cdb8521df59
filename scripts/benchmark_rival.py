"""One timed run of TRL or the Hugging Face Trainer, for benchmark_speed.py. Prints its steps as JSON."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.began = self.seconds = 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.began


def main(spec: dict[str, Any]) -> None:
    rows = [json.loads(line) for line in Path(spec["ids"]).read_text().splitlines()]
    cuda, tokenizer = torch.cuda.is_available(), AutoTokenizer.from_pretrained(spec["model"])
    settings = {
        "output_dir": spec["output"],
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "bf16": cuda,
        "use_cpu": not cuda,
        "disable_tqdm": True,
        "train_sampling_strategy": "sequential",
        **spec["settings"],
    }
    settings["gradient_accumulation_steps"] = spec["batch"] // settings.get("per_device_train_batch_size", 8)
    dtype = torch.bfloat16 if cuda and spec["lora"] else torch.float32
    if spec["labels"]:
        model = AutoModelForSequenceClassification.from_pretrained(spec["model"], num_labels=spec["labels"])
        rows = [{"input_ids": row["input_ids"], "labels": row["labels"][0]} for row in rows]
    else:
        model = AutoModelForCausalLM.from_pretrained(spec["model"], dtype=dtype)
    shared = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    if spec["library"] == "trl":
        from trl import SFTConfig, SFTTrainer

        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        arguments = SFTConfig(max_length=None, **settings)
        trainer = SFTTrainer(model, arguments, peft_config=lora if spec["lora"] else None, **shared)
    else:
        from transformers import DataCollatorForSeq2Seq

        collator = None if spec["labels"] else DataCollatorForSeq2Seq(tokenizer)
        trainer = Trainer(model, TrainingArguments(**settings), collator, **shared)
    # shardrun's clock starts after its trial pass, so this one gets a warm start too.
    ids = torch.tensor([rows[0]["input_ids"][:64]], device=trainer.model.device)
    trainer.model(input_ids=ids).logits.sum().backward()
    trainer.model.zero_grad()
    trainer.add_callback(clock := Clock())
    trainer.train()
    result = {"seconds": clock.seconds, "first_loss": trainer.state.log_history[0]["loss"]}
    print(json.dumps(result | ({"peak_bytes": torch.cuda.max_memory_reserved()} if cuda else {})))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
