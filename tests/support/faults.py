"""Faults for ranks to suffer, put in through torch's own hooks. Each is a `before` of `runs.start`."""

import os
import resource
import signal
import time

import torch


def _on_module(class_name, action):
    def hook(module, inputs, output):
        return (
            action(module, inputs, output)
            if type(module).__name__.removeprefix("FSDP") == class_name
            else None
        )

    torch.nn.modules.module.register_module_forward_hook(hook)


def _on_training_pass(rank, number, action):
    """On that rank, in its `number`-th forward pass with gradients, trial passes included."""
    passes = [0]

    def count(module, inputs, output):
        passes[0] += torch.is_grad_enabled()
        if passes[0] == number and torch.is_grad_enabled() and int(os.environ.get("RANK", 0)) == rank:
            action()

    _on_module("LlamaRotaryEmbedding", count)


def crash(rank, number):
    _on_training_pass(rank, number, lambda: 1 / 0)


def sleep_for_ever():
    time.sleep(3600)


def hang(rank, number):
    _on_training_pass(rank, number, sleep_for_ever)


def send_signal(rank, number, name):
    _on_training_pass(rank, number, lambda: os.kill(os.getpid(), getattr(signal, name)))


def poison(token):
    """Wherever this token is in the input, the model computes NaN."""

    def spoil(module, inputs, output):
        return output.masked_fill((inputs[0] == token)[..., None], torch.nan)

    _on_module("Embedding", spoil)


def small_device(tokens, after=0):
    """A device that has room for so many tokens in a pass, and for any number with checkpointing."""
    passes = [0]

    def allocate(module, inputs, output):
        passes[0] += torch.is_grad_enabled()
        if (
            passes[0] > after
            and output.shape[1] > tokens
            and module.training
            and not module.gradient_checkpointing
        ):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    _on_module("LlamaDecoderLayer", allocate)


def small_disk(file_bytes):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))
