"""Builds Kiln's kernels for this processor."""

from concurrent.futures import Future
from pathlib import Path

from torch._inductor import cpp_builder

from ..cpp import Compiler
from ..processor import Processor

_SOURCES = Path(__file__).with_name("kernels")


def _flags(processor: Processor) -> list[str]:
    is_avx512 = processor.vectors == "AVX512"
    has_pairs = is_avx512 and processor.has_bf16
    macros = ["-DKILN_AVX512"] * is_avx512 + ["-DKILN_BF16"] * has_pairs + ["-DKILN_VNNI"] * processor.has_vnni
    if cpp_builder.is_msvc_cl():
        return [*macros, f"/arch:{processor.vectors}"]
    extensions = ["avx2", "fma", "f16c"] + ["avx512f", "avx512bw", "avx512vl"] * is_avx512 + ["avx512bf16"] * has_pairs
    if processor.has_vnni:
        extensions.append("avx512vnni" if is_avx512 else "avxvnni")
    # The loops that matter are unrolled in the source, so -O3 only takes longer.
    return [*macros, *(f"-m{extension}" for extension in extensions), "-O2", "-fno-strict-aliasing"]


def compile_kernels(compiler: Compiler, processor: Processor) -> Future[Path]:
    files = {path.name: path.read_text(encoding="utf-8") for path in sorted(_SOURCES.iterdir())}
    return compiler.standalone_library(files, "kernels.cpp", _flags(processor))
