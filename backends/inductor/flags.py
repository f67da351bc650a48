"""The flags of a build: `rewrite.NAME=true` for one of Kiln's rewrites, or `KEY=VALUE` for `torch._inductor.config`."""

import ast
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

REWRITES = ("linear", "packed_linear", "int8_linear", "convolution", "attention", "gelu", "widen")
GPU_REWRITES = (
    "group_norm",
    "pointwise",
    "patches",
    "channels_last",
    "joined_channels",
    "fastest_attention",
    "int8_kernels",
)

_REWRITE_DEFAULTS = {f"rewrite.{name}": False for name in (*REWRITES, *GPU_REWRITES)}
_WORDS = {"true": True, "false": False, "none": None}


@dataclass
class Flags:
    rewrites: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)


def parse_flags(flags: Sequence[str], inductor_defaults: Mapping[str, Any]) -> Flags:
    """Of two flags with one key the later counts, so the owner's override the recipe's."""
    defaults = {**inductor_defaults, **_REWRITE_DEFAULTS}
    values = dict(_parse(flag, defaults) for flag in flags)
    rewrites = [name for name in (*REWRITES, *GPU_REWRITES) if values.pop(f"rewrite.{name}", False)]
    return Flags(rewrites, values)


def _parse(flag: str, defaults: Mapping[str, Any]) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in flag.partition("="))
    key = key.removeprefix("config.")
    if not equals:
        raise ValueError(f"the Inductor flag {flag!r} is not of the form KEY=VALUE, such as cpp.simdlen=256")
    if key not in defaults:
        hint = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(key, list(defaults), n=1))
        raise ValueError(f"the Inductor flag {flag!r} names no setting of torch._inductor.config{hint}")
    default = defaults[key]
    value = text if isinstance(default, str) else _literal(text)
    if isinstance(default, bool) and not isinstance(value, bool):
        raise ValueError(f"the Inductor flag {flag!r} takes true or false")
    if isinstance(default, int | float) and not isinstance(value, int | float | None):
        raise ValueError(f"the Inductor flag {flag!r} takes a number")
    return key, value


def _literal(text: str) -> Any:
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
