"""Points IREE at the HIP library that torch has loaded."""

import re

import psutil

# IREE looks only for the name without a version, which ROCm's wheels lack from 7 on, and its Windows driver too.
_LIBRARY = re.compile(r".*[\\/](libamdhip64\.so[.\d]*|amdhip64(_\d+)?\.dll)", re.IGNORECASE)


def hip_flags() -> list[str]:
    """Any other copy of the library would not know torch's memory either."""
    paths = (mapping.path for mapping in psutil.Process().memory_maps())
    return [f"--hip_dylib_path=file:{path}" for path in filter(_LIBRARY.fullmatch, paths)][:1]
