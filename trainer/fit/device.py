"""One device and its host, as far as fitting a job needs to know them."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Annotated, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field


class Profile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Host(Profile):
    """What one node gives the job, after the limits of cgroups and Slurm."""

    cores: Annotated[int, Field(ge=1)]
    memory: Annotated[int, Field(ge=1)]


class Device(Profile):
    kind: Literal["cpu", "cuda", "mps"]
    """AMD's cards are `cuda` too, as in torch."""
    name: str
    memory: Annotated[int, Field(ge=1)]
    free_memory: int | None = None
    """Of a GPU, when it was looked at."""
    capability: tuple[int, int] | None = None
    """CUDA's compute capability."""
    rocm: bool = False
    mig: bool = False
    native_bf16: bool = False
    """For the devices that have no compute capability."""
    half_flops: float | None = None
    """Dense 16-bit operations each second."""
    fp32_flops: float | None = None

    @property
    def ampere_or_later(self) -> bool:
        return self.kind == "cuda" and not self.rocm and (self.capability or (0, 0)) >= (8, 0)

    @property
    def bf16(self) -> bool:
        return self.native_bf16 or self.ampere_or_later

    @property
    def used_by_others(self) -> int:
        """An idle GPU already lacks what its driver reserves, which the overhead counts."""
        used = 0 if self.free_memory is None else self.memory - self.free_memory
        return used if used > 2**30 else 0

    def peak_flops(self, precision: str) -> float | None:
        return self.fp32_flops if precision == "fp32" else self.half_flops

    def shared_by(self, ranks: int) -> "Device":
        """CPU ranks divide one machine. Any other rank has its device to itself."""
        if self.kind != "cpu":
            return self
        return self.model_copy(update={"memory": max(1, self.memory // ranks)})


class Card(Profile):
    aliases: list[str] = []
    pattern: str
    memory_mib: int
    capability: tuple[int, int]
    half_tflops: float
    fp32_tflops: float
    nvlink_gb_per_s: float | None = None
    host_gib: int
    cost: float

    def device(self, name: str) -> Device:
        return Device(
            kind="cuda",
            name=name,
            memory=self.memory_mib * 2**20,
            capability=self.capability,
            half_flops=self.half_tflops * 1e12,
            fp32_flops=self.fp32_tflops * 1e12,
        )


@cache
def cards() -> dict[str, Card]:
    listed = yaml.safe_load(files("shardrun.trainer.fit").joinpath("cards.yaml").read_text())
    return {name: Card.model_validate(values) for name, values in listed.items()}


def cards_like(text: str) -> list[str]:
    """The cards that a driver's or a cluster's name for a GPU may mean, smallest memory first."""
    words = re.sub(r"[^a-z0-9]+", " ", text.lower())
    found = [name for name, card in cards().items() if re.search(rf"\b({card.pattern})\b", words)]
    sized = [name for name in found if re.search(rf"(?<!\d){name.rpartition('-')[2][:-2]} ?(gb?)?\b", words)
             and name.endswith("gb")]  # fmt: skip
    return sorted(sized or found, key=lambda name: cards()[name].memory_mib)


def card_of(device: Device) -> Card | None:
    like = [cards()[name] for name in cards_like(device.name)]
    return min(like, key=lambda card: abs(card.memory_mib * 2**20 - device.memory), default=None)


def with_speed(device: Device) -> Device:
    """A detected GPU with the catalogue's speed. A MIG slice gets its share by memory."""
    card = card_of(device)
    if card is None:
        return device
    share = min(1.0, device.memory / (card.memory_mib * 2**20)) if device.mig else 1.0
    speeds = {"half_flops": card.half_tflops, "fp32_flops": card.fp32_tflops}
    return device.model_copy(update={key: value * 1e12 * share for key, value in speeds.items()})


def weakest(devices: Sequence[Device]) -> Device:
    """All ranks run one plan, so it must suit the least memory and the oldest chip among them."""
    tightest = min(devices, key=lambda device: device.memory - device.used_by_others)
    oldest = min(devices, key=lambda device: (device.bf16, device.capability or (0, 0)))
    return tightest.model_copy(update={"capability": oldest.capability, "native_bf16": oldest.native_bf16})
