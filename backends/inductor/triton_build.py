"""Compiles Inductor's Triton kernels into binaries that torch's static launcher runs without Triton."""

from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import GridExpr

_SPECIAL_LAUNCHES = {
    "global_scratch_size": "scratch memory",
    "tensordesc_arg_names": "tensor descriptors",
    "launch_pdl": "a programmatic dependent launch",
}


def compile_triton(name: str, source: str, folder: Path) -> tuple[dict[str, Any], str]:
    """Writes the binary. Returns its entry in the handle, and the source of a function `name` that launches it."""
    autotuner = getattr(PyCodeCache.load(source), name)
    # If Inductor has timed this kernel, the winner is its only launcher. Otherwise its heuristics' choice comes first.
    chosen = autotuner.launchers[0].config if autotuner.launchers else autotuner.configs[0]
    with config.patch(use_static_cuda_launcher=True, strict_static_cuda_launcher=True):
        compiled = autotuner._precompile_config(chosen)
    _refuse_special_launch(name, compiled.kernel)
    file = f"{name}.{'hsaco' if torch.version.hip else 'cubin'}"
    (folder / file).write_bytes(compiled.kernel.cubin_raw)
    return {"name": name, "file": file, "shared_bytes": compiled.kernel.shared}, _launcher(name, compiled)


def _refuse_special_launch(name: str, kernel: Any) -> None:
    """Older static launchers refuse these kernels. Newer ones serve them in Python, which the wrapper does not run."""
    for attribute, need in _SPECIAL_LAUNCHES.items():
        if getattr(kernel, attribute, None):
            raise NotImplementedError(f"Inductor's kernel {name} needs {need}, which Kiln does not provide")


def _launcher(name: str, compiled: Any) -> str:
    kernel = compiled.kernel
    _, parameters, absent = compiled._get_arg_lists(kernel.arg_names, kernel.declared_constexprs)
    # torch 2.8 counts the block sizes among them, though the wrapper passes none.
    parameters = [parameter for parameter in parameters if parameter not in compiled.config.kwargs]
    passed = [
        argument
        for index, argument in enumerate(kernel.arg_names)
        if index not in kernel.full_constexprs and argument not in absent
    ]
    # Given a tensor, the launcher would ask the driver about its address.
    passed = [f"{name}.data_ptr()" if kind == "O" else name for name, kind in zip(passed, kernel.arg_tys, strict=True)]
    # Triton appends pointers to scratch memory, which these kernels do not use.
    scratch = 2 if torch.version.hip else kernel.has_global_scratch + getattr(kernel, "has_profile_scratch", 0)
    grid = GridExpr.from_meta(compiled.inductor_meta, compiled.config)
    launch = (
        f"gpu_functions[{name!r}], {grid.x_grid}, {grid.y_grid}, {grid.z_grid}, {kernel.num_warps}, {kernel.shared}, "
        f"{kernel.arg_tys + 'O' * scratch!r}, ({', '.join(passed + ['None'] * scratch)},), stream"
    )
    body = [*grid.prefix, f"launch_on_gpu({launch})"]
    return f"def {name}({', '.join(parameters)}, stream):\n" + "".join(f"    {line}\n" for line in body)
