"""Faults for ranks to suffer, put in through torch's own hooks. Each is a `before` of `runs.start`."""

import os
import resource
import signal
import time
from contextlib import suppress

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
    """On that rank, in its `number`-th forward pass in training mode, trial passes included."""
    passes = [0]

    def count(module, inputs, output):
        passes[0] += module.training
        if passes[0] == number and module.training and int(os.environ.get("RANK", 0)) == rank:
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
        passes[0] += module.training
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


def list_checksummed_files(log):
    """Appends the path of each checkpoint file that this rank verifies."""
    from shardrun.trainer.checkpoint import integrity

    checksum = integrity.file_checksum

    def listing(path):
        with log.open("a") as stream:
            stream.write(f"{path}\n")
        return checksum(path)

    integrity.file_checksum = listing


def fill_disk(folder, once_there_is):
    """In the first forward pass that finds the path `once_there_is`, another program fills the disk of `folder`."""

    def fill(*_):
        if once_there_is.exists():
            with suppress(OSError), (folder / "filler").open("ab", buffering=0) as file:
                while file.write(bytes(4096)):
                    pass

    _on_module("LlamaRotaryEmbedding", fill)
