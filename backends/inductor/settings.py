"""Inductor's configuration, before the owner's flags."""

from typing import Any

from .processor import this_processor

_COMMON = {
    "compile_threads": 1,  # a pool of subprocesses would import torch once per core
    "fx_graph_cache": False,  # Kiln's store is the cache
    "deterministic": True,  # no choice that changes bits is left to a timing
    "fallback_random": True,
    # It rounds a biased product to 16 bits within a fused kernel, and Triton 3.9's ptxas crashes on that for sm_86.
    "emulate_precision_casts_on_saved_tensors": False,
    "cpp.dynamic_threads": True,
    "triton.descriptive_names": False,  # Triton shortens a long name in its cache, where Inductor then misses it
    "aot_inductor.enable_line_tables": False,
}

_WRAPPER = {
    "allow_buffer_reuse": False,  # it keeps a dead buffer until one of the same size is needed; a plan does better
    "cpp.descriptive_names": False,
    "graph_partition": False,
    "triton.autotune_pointwise": False,
    # Tracing its patterns takes seconds, and they look for attention and for constant weights, which these graphs lack.
    "pattern_matcher": False,
}


def inductor_settings(recipe: str) -> dict[str, Any]:
    settings: dict[str, Any] = dict(_COMMON)
    if recipe == "wrapper":
        settings |= _WRAPPER
    elif recipe == "aoti":
        settings["aot_inductor.compile_wrapper_opt_level"] = "O0"  # the wrapper only calls kernels
        settings["aot_inductor.precompile_headers"] = False  # they take longer than a build, and stay in /tmp for good
    if this_processor().is_x86:
        settings["cpp.vec_isa_ok"] = True  # skips a trial compilation per instruction set
        settings["cpp.march"] = ""  # only the extensions named in the key, not all that -march=native finds
    return settings
