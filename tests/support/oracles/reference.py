"""What training should give: a plain PyTorch loop that takes one example at a time, in the file's order."""

import torch
from peft import PeftModel, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

from shardrun.trainer.resolving.job import resolve


def plain_training(job, steps, adapter=None, model=None):
    """Each step's loss and gradient norm, and the weights at the end. The rate is constant."""
    split = resolve(job).data.train
    model = model or AutoModelForCausalLM.from_pretrained(job.model.name, attn_implementation="eager")
    model = PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": job.train.weight_decay},
        {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[job.train.optimizer](
        groups, lr=job.learning_rate
    )
    size = job.train.global_batch_size
    batches = [range(start, min(start + size, len(split))) for start in range(0, len(split), size)]
    losses, norms = [], []
    for step in range(steps):
        total, count = 0, 0
        for index in batches[step % len(batches)]:
            ids, labels = torch.tensor(split[index].input_ids), torch.tensor(split[index].labels)
            total += torch.nn.functional.cross_entropy(
                model(ids[None], use_cache=False).logits[0, :-1], labels[1:], reduction="sum"
            )
            count += int((labels[1:] != -100).sum())
        (total / count).backward()
        losses.append(total.item() / count)
        norm = torch.cat([p.grad.flatten() for p in trained if p.grad is not None]).double().norm()
        torch.nn.utils.clip_grads_with_norm_(trained, job.train.max_grad_norm or torch.inf, norm.float())
        norms.append(float(norm))
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, get_peft_model_state_dict(model) if adapter else model.state_dict()
