"""Finds tokens and passwords in text that others will read, such as a batch script or a report.

A secret is recognized by its format, by the name or command that it is given to, or as the value of a secret
environment variable. A value that the shell reads at run time, such as `$(cat ~/.token)`, does not count.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

HIDDEN = "[hidden]"

_WORDS = r"token|secret|password|passwd|passphrase|credentials?|signature|(?:api|access|secret|private|license)[_-]?key"
_SPECIAL_TOKENS = r"(?:bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|image|audio|video|per)[_-]token"
_NAME = rf"(?!(?i:[\w.-]*{_SPECIAL_TOKENS})\b)(?:(?i:[\w.-]*?(?:{_WORDS}))|[A-Z0-9_]+_(?:KEY|PASS|PAT))"
# What the shell would expand, a path, the next option and a switch's value are no secrets.
_VALUE = r"""["']?(?P<secret>(?![$`~<]|\.{0,2}/|--|(?i:[01]|true|false)(?![^\s"';]))[^\s"'&;]+)"""
_OPTIONS = r"(?:[ \t]+(?:--host[ \t]+\S+|--?[\w-]+(?:=\S+)?))*"
_SHAPES = (
    r"hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|sk-[\w-]{32,}"
    r"|A[KS]IA[A-Z0-9]{16}|xox[abp]-[\w-]{20,}|wandb_v1_\w{20,}|nvapi-[\w-]{30,}"
)
_PATTERNS = [
    (re.compile(pattern), what)
    for pattern, what in (
        (rf"(?<![\w.-])(?P<name>{_NAME})={_VALUE}", ""),
        (rf"(?<![\w.-])(?P<name>(?=--|aws_){_NAME})[ \t]+{_VALUE}", ""),
        (rf"\b(?:setenv|set[ \t]+-g?x)[ \t]+(?P<name>{_NAME})[ \t]+{_VALUE}", ""),
        (rf"""["'](?P<name>{_NAME})["']:[ \t]*(?=["']){_VALUE}""", ""),
        (rf"\b(?:wandb|swanlab)[ \t]+login{_OPTIONS}[ \t]+(?!-|https?:)(?![|>#]|\d>){_VALUE}", "of a login"),
        (rf"\b(?:login|sshpass)\b[^\n;&|]*?[ \t]-p[ \t]*{_VALUE}", "of a login"),
        (rf"\b(?:echo|printf)[ \t]+{_VALUE}[\"']?[ \t]*\|[^\n;&]*\b(?:login|kinit)\b", "of a login"),
        (rf"\blogin[ \t]+\S+[ \t]+password[ \t]+{_VALUE}", "of a login"),
        (rf"\bcurl\b[^\n;&|]*?[ \t](?:-u|--user|-U|--proxy-user)[ \t=]*[^\s:]+:{_VALUE}", "of a login"),
        (rf"(?i)\b(?:authorization:[ \t]*(?:bearer|basic|token)|x-api-key:)[ \t]*{_VALUE}", "in a header"),
        # Slurm's `B:USR1@60` and an image's `name:tag@sha256:...` have the same shape as a login.
        (r"(?<![\w.%-])[\w.%-]+:(?P<secret>(?![$`])[^\s/\"']+)@(?!sha256:|\d+\b(?!\.))[\w$\[]", "in an address"),
        (rf"\b(?P<secret>{_SHAPES})", "that has the form of an access token"),
        (r"(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*)", "of a private key"),
    )
]  # fmt: skip
_SHORTEST_VARIABLE = 8


class Secret(NamedTuple):
    """Where a text holds a secret."""

    start: int
    end: int
    description: str
    """What follows "the secret" in a message: its name, or where it stands. It is never the value."""


def is_secret_name(name: str) -> bool:
    return bool(re.fullmatch(_NAME, name))


def find_secrets(text: str, environ: Mapping[str, str]) -> Iterator[Secret]:
    """Yields the secrets in the text. They may overlap."""
    for name, value in environ.items():
        if len(value) >= _SHORTEST_VARIABLE and value in text and value[0] != "/" and is_secret_name(name):
            yield from (Secret(*match.span(), name) for match in re.finditer(re.escape(value), text))
    for pattern, what in _PATTERNS:
        yield from (Secret(*match.span("secret"), what or match["name"]) for match in pattern.finditer(text))


def without_secrets(text: str, environ: Mapping[str, str]) -> str:
    """Returns the text with `HIDDEN` in place of each secret."""
    parts, shown_from = [], 0
    for start, end, _ in sorted(find_secrets(text, environ)):
        if start >= shown_from:
            parts += [text[shown_from:start], HIDDEN]
        shown_from = max(shown_from, end)
    return "".join([*parts, text[shown_from:]])
