"""The validated value types of a job's keys."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from shardrun.trainer.util.units import parse_duration, parse_size
from shardrun.trainer.util.yaml_text import as_written


def expect(description: str) -> WrapValidator:
    """Make a union type fail with "should be `description`", in place of one error for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(f"should be {description}") from None

    return WrapValidator(validate)


def _parses(parser: Callable[[str], float]) -> AfterValidator:
    def validate(text: str) -> str:
        if parser(text) <= 0:
            raise ValueError("should be above zero")
        return text

    return AfterValidator(validate)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("should be a text encoding such as utf-8, cp1251 or shift_jis") from None
    return name


def listed(value: Any) -> Any:
    """Wrap a single value in a list, and leave a list as it is."""
    return value if isinstance(value, list | tuple) else [value]


def named(key: str) -> Callable[[Any], Any]:
    """Make a validator for a list of sections, in which a bare value is short for `{key: value}`."""
    return lambda value: [
        item if isinstance(item, dict | BaseModel) else {key: item} for item in listed(value)
    ]


Auto = Literal["auto"]
Text = Annotated[str, BeforeValidator(as_written)]
Texts = Annotated[list[Text], BeforeValidator(listed, json_schema_input_type=str | list[str])]
EncodingName = Annotated[Text, AfterValidator(_known_encoding)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Duration = Annotated[str, _parses(parse_duration)]
AutoCount = Annotated[Auto | Count, expect("auto or a whole number above zero")]
AutoFlag = Annotated[Auto | bool, expect("auto, true or false")]
MemoryLimit = Annotated[
    Annotated[float, Field(gt=0, le=1)] | Annotated[str, _parses(parse_size)] | None,
    expect("a fraction such as 0.9 or a size such as 40GB"),
]
