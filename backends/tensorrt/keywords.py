"""The keywords for torch-tensorrt, which takes a misspelt one without a word."""

import difflib
from collections.abc import Sequence

Value = bool | int | str

DEFAULTS: dict[str, Value] = {
    # Otherwise any attention mask may be taken for a causal one.
    "attn_bias_is_causal": False,
    # Its engine cache hashes too little to tell graphs apart.
    "cache_built_engines": False,
    "reuse_cached_engines": False,
    # Weights are inputs, so there is nothing to refit.
    "immutable_weights": True,
    # As in torch's own matrix products.
    "disable_tf32": True,
    "use_fp32_acc": True,
}

SETTABLE: dict[str, type[Value]] = {
    "assume_dynamic_shape_support": bool,
    "decompose_attention": bool,
    "disable_tf32": bool,
    "enable_experimental_decompositions": bool,
    "l2_limit_for_tiling": int,
    "max_aux_streams": int,
    "num_avg_timing_iters": int,
    "optimization_level": int,
    "tiling_optimization_level": str,
    "truncate_double": bool,
    "use_fp32_acc": bool,
    "workspace_size": int,
}


def parse_flags(flags: Sequence[str]) -> dict[str, Value]:
    """Each flag is `keyword=value`, and a later one wins."""
    keywords = {}
    for flag in flags:
        keyword, _, text = (part.strip() for part in flag.partition("="))
        if keyword not in SETTABLE:
            (nearest,) = difflib.get_close_matches(keyword, SETTABLE, n=1, cutoff=0)
            raise ValueError(f"{keyword!r} is not a TensorRT flag that can be set; the nearest is {nearest!r}")
        keywords[keyword] = _parse_value(keyword, text)
    return keywords


def _parse_value(keyword: str, text: str) -> Value:
    kind = SETTABLE[keyword]
    if kind is bool and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if kind is int and text.isdecimal():
        return int(text)
    if kind is str and text:
        return text
    expected = {bool: "True or False", int: "a whole number", str: "a word"}[kind]
    raise ValueError(f"the TensorRT flag {keyword} takes {expected} after '=', not {text!r}")
