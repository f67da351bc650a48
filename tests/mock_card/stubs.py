"""Writes C for the CUDA functions that torch or Triton can ask for and the driver's sources do not define."""

import re
import subprocess
from pathlib import Path

_TORCH_LIBRARIES = ("torch_cuda", "c10_cuda", "torch_python", "torch_cpu", "caffe2_nvrtc")
_CUDA_FUNCTION = re.compile(r"(__)?(cu(?!File)[A-Z]|cuda[A-Z]|cublas|cudnn)\w+")
_DRIVER_FUNCTION = r"cu[A-Z][A-Za-z0-9]+"
# The first pattern that fits a function's name gives its body.
_BODIES = (
    (r"cublas.*([gG]emm|gemv|[dD]ot).*", "return mock_card_cublas_product(first);"),
    (r"cublasLt.*Create|cudnnCreate.*", "return mock_card_create_descriptor(first);"),
    (r"__cuda.*|cuLogs.*|.*(Set|Destroy).*|.*(Finalize|TrimTo|Unload)", "return 0;"),
    (r".*", "return mock_card_not_modelled(__func__);"),
)
_DECLARATIONS = """\
int mock_card_cublas_product(void*);
int mock_card_create_descriptor(void*);
int mock_card_not_modelled(const char*);
"""


def stubs_source(torch: Path, triton: Path, driver_object: Path) -> str:
    defined = _symbols("--defined-only", driver_object)
    defined |= {name.removesuffix("_v2") for name in defined}
    missing = sorted(name for name in _wanted(torch, triton) - defined if _CUDA_FUNCTION.fullmatch(name))
    return _DECLARATIONS + "".join(f"int {name}(void* first) {{ {_body(name)} }}\n" for name in missing)


def _wanted(torch: Path, triton: Path) -> set[str]:
    libraries = [torch / "lib" / f"lib{name}.so" for name in _TORCH_LIBRARIES]
    linked = _symbols("--dynamic", "--undefined-only", *libraries)
    # c10 looks some up by name, and Triton compiles its launcher on first use.
    c10 = (torch / "lib" / "libc10_cuda.so").read_text(encoding="latin-1")
    launcher = (triton / "backends" / "nvidia" / "driver.c").read_text(encoding="utf-8")
    return {
        *linked,
        *re.findall(rf"(?<=\0){_DRIVER_FUNCTION}(?=\0)", c10),
        *re.findall(rf"\b{_DRIVER_FUNCTION}\b", launcher),
    }


def _symbols(*arguments: str | Path) -> set[str]:
    listing = subprocess.check_output(["nm", "--portability", *arguments], text=True)
    return {line.split()[0].partition("@")[0] for line in listing.splitlines() if line}


def _body(name: str) -> str:
    return next(body for pattern, body in _BODIES if re.fullmatch(pattern, name))
