"""Inductor's configuration for every build."""

import shutil
from typing import Any

from .processor import this_processor


def inductor_settings() -> dict[str, Any]:
    settings: dict[str, Any] = {
        "compile_threads": 1,  # a pool of subprocesses would import torch once per core
        "fx_graph_cache": False,  # Kiln's store is the cache
        "deterministic": True,  # no choice that changes bits is left to a timing
        "fallback_random": True,
        "cpp.dynamic_threads": True,
        # Inductor checksums its precompiled header with the openssl program.
        "cpp_cache_precompile_headers": shutil.which("openssl") is not None,
        "aot_inductor.precompile_headers": shutil.which("openssl") is not None,
    }
    if this_processor().is_x86:
        settings["cpp.vec_isa_ok"] = True  # skips a trial compilation and a fresh `import torch` per instruction set
        settings["cpp.march"] = ""  # only the extensions named in the key, not all that -march=native finds
    return settings
