"""Hardware by name: `a100-80gb`, `8xh100-80gb`, `4x8xh100-80gb` (nodes first), or a Hugging Face tier."""

import difflib
import re
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from shardrun.launcher.hardware.profile import Hardware, read_profile
from shardrun.trainer.planning.device import Host, cards
from shardrun.trainer.planning.host import cpu_device
from shardrun.trainer.util.errors import UserError

_NAME = re.compile(r"(?:(?:([1-9]\d{0,3})x)?([1-9]\d{0,4})x)?(.+)")
_CORES_PER_CARD = 8
_CARDS_PER_NODE = 8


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
    name = f"{count}x{card_name}" if count > 1 else card_name
    return Hardware(
        name=f"{nodes}x{count}x{card_name}" if nodes > 1 or count > _CARDS_PER_NODE else name,
        devices=[card.device(card_name)] * count,
        host=Host(cores=_CORES_PER_CARD * count, memory=card.host_gib * 2**30 * count),
        nodes=nodes,
        nvlink=count > 1 and card.always_has_nvlink,
        cost=card.cost * count * nodes,
    )


def named_hardware(name: str) -> Hardware:
    """Return the profile for a tier's name or for `[NODESx][GPUSx]CARD`, or raise `UserError`.

    More than 8 GPUs without NODES are nodes of 8.
    """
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
    gpus = int(count or 1)
    if nodes or gpus <= _CARDS_PER_NODE:
        return _of_cards(known[card], gpus, int(nodes or 1))
    full, left = divmod(gpus, _CARDS_PER_NODE)
    if left:
        raise UserError(
            f"{name!r} does not fill nodes of {_CARDS_PER_NODE} GPUs. Give the nodes too, as in 1x{count}x{card}."
        )
    return _of_cards(known[card], _CARDS_PER_NODE, full)


def load_hardware(name_or_file: str) -> Hardware:
    """Return the profile that --hardware names: a saved file, or a name from the catalogue."""
    path = Path(name_or_file).expanduser()
    if path.is_file() or path.suffix in (".json", ".yaml", ".yml") or "/" in name_or_file:
        return read_profile(path)
    return named_hardware(name_or_file)


def basic_entries() -> list[Hardware]:
    """List the tiers and a single GPU of each model, cheapest first, for `shardrun hardware --list`."""
    return sorted(map(named_hardware, [*tiers(), *cards()]), key=lambda hardware: hardware.cost or 0.0)


@cache
def catalogue() -> list[Hardware]:
    """List the tiers and the common machines that advice may suggest, cheapest first."""
    entries = [_tier(name) for name in tiers()]
    for name, card in cards().items():
        if not card.advised:
            continue
        entries += [_of_cards(name, count, 1) for count in (1, 2, 4, 8)]
        if card.always_has_nvlink:
            entries += [_of_cards(name, 8, nodes) for nodes in (2, 4, 8, 16, 32)]
    return sorted(entries, key=lambda hardware: hardware.cost or 0.0)
