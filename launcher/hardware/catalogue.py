"""Hardware by name: `a100-80gb`, `8xh100-80gb`, `4x8xh100-80gb` (nodes first), or a Hugging Face tier."""

import difflib
import re
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from shardrun.launcher.hardware.profile import Hardware, read_profile
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.fit.device import Host, cards
from shardrun.trainer.fit.host import cpu_device

_NAME = re.compile(r"(?:(?:([1-9]\d{0,3})x)?([1-9]\d?)x)?(.+)")
_CORES_PER_CARD = 8


@cache
def tiers() -> dict[str, dict[str, Any]]:
    return yaml.safe_load(files("shardrun.launcher.hardware").joinpath("tiers.yaml").read_text())


def _tier(name: str) -> Hardware:
    tier = tiers()[name]
    host = Host(cores=tier["cores"], memory=tier["host_gb"] * 10**9)
    card = tier.get("card")
    devices = [cards()[card].device(card)] * tier["count"] if card else [cpu_device(host)]
    return Hardware(name=name, devices=devices, host=host, cost=tier["cost"])


def _of_cards(card_name: str, count: int, nodes: int) -> Hardware:
    card = cards()[card_name]
    return Hardware(
        name=f"{nodes}x{count}x{card_name}"
        if nodes > 1
        else f"{count}x{card_name}"
        if count > 1
        else card_name,
        devices=[card.device(card_name)] * count,
        host=Host(cores=_CORES_PER_CARD * count, memory=card.host_gib * 2**30 * count),
        nodes=nodes,
        nvlink=count > 1 and card.nvlink_gb_per_s is not None,
        cost=card.cost * count * nodes,
    )


def named_hardware(name: str) -> Hardware:
    if name.lower() in tiers():
        return _tier(name.lower())
    known = {alias: card for card, values in cards().items() for alias in (card, *values.aliases)}
    match = _NAME.fullmatch(name.lower())
    nodes, count, card = match.groups() if match else (None, None, "")
    if card not in known:
        nearest = difflib.get_close_matches(card, [*cards(), *tiers()], n=1)
        raise UserError(
            f"Unknown hardware {name!r}.{f' Did you mean {nearest[0]}?' if nearest else ''} "
            f"Give a profile's file, a tier ({', '.join(tiers())}), or [NODESx][GPUSx]CARD with one of: "
            f"{', '.join(cards())}."
        )
    return _of_cards(known[card], int(count or 1), int(nodes or 1))


def load_hardware(name_or_file: str) -> Hardware:
    path = Path(name_or_file).expanduser()
    if path.is_file() or path.suffix in (".json", ".yaml", ".yml") or "/" in name_or_file:
        return read_profile(path)
    return named_hardware(name_or_file)


def basic_entries() -> list[Hardware]:
    """The tiers, and one of each card."""
    return [entry for entry in catalogue() if entry.name in tiers() or entry.name in cards()]


@cache
def catalogue() -> list[Hardware]:
    """The tiers and the usual machines, cheapest first."""
    entries = [_tier(name) for name in tiers()]
    for name, card in cards().items():
        entries += [_of_cards(name, count, 1) for count in (1, 2, 4, 8)]
        if card.nvlink_gb_per_s and card.capability >= (8, 0):
            entries += [_of_cards(name, 8, nodes) for nodes in (2, 4, 8, 16, 32)]
    return sorted(entries, key=lambda hardware: hardware.cost or 0.0)
