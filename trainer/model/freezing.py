"""`model.freeze`: the parameters that a full fine-tune leaves as they are."""

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

from shardrun.trainer.config.patterns import matches
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.util.errors import UserError


def _covers(name: str, pattern: str) -> bool:
    """Whether the pattern matches the parameter, or a module that holds it."""
    return any(matches(path, pattern) for path in accumulate(name.split("."), "{}.{}".format))


def _chosen(model: Any, patterns: Sequence[str]) -> set[Any]:
    """The parameters to freeze. A later pattern overrules an earlier one. A tied weight goes by all its names."""
    parameters, chosen = dict(model.named_parameters(remove_duplicate=False)), set[Any]()
    for pattern in patterns:
        found = {value for name, value in parameters.items() if _covers(name, pattern.removeprefix("!"))}
        if not found:
            names = list(parameters)
            examples = ", ".join(dict.fromkeys([*names[:2], names[-1]]))
            raise UserError(
                f"model.freeze: {pattern!r} matches no parameter. They are named like {examples}."
            )
        chosen = chosen - found if pattern.startswith("!") else chosen | found
    return chosen


def freeze(model: Any, spec: ModelSpec, new_weights: Collection[str] = ()) -> None:
    """Freezes what `model.freeze` names in a Transformers model. `new_weights` have no pretrained values.

    Raises `UserError` if that leaves nothing to train, or freezes something that has never been trained.
    """
    if not spec.settings.freeze:
        return
    if not (chosen := _chosen(model, spec.settings.freeze)):
        raise UserError("model.freeze freezes nothing: a `!` only takes back. Put `*` before it.")
    for parameter in chosen:
        parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(
            "model.freeze leaves nothing to train. Remove a pattern, or take a part back with `!`."
        )
    if name := next((name for name in new_weights if model.get_parameter(name) in chosen), None):
        raise UserError(f"model.freeze would leave {name} random, as it is new. Add '!{name}' to the list.")
    if spec.settings.add_tokens and model.get_input_embeddings().weight in chosen:
        raise UserError(
            "model.freeze has the embeddings, which model.add_tokens must train. Remove one of them."
        )
