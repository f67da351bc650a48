import dataclasses
import functools

import pytest
import torch
from torch._inductor import config

from comfyui_kiln.backends.inductor.cpp import Compiler
from comfyui_kiln.backends.inductor.cpu.calls import Kernels
from comfyui_kiln.backends.inductor.cpu.library import compile_kernels
from comfyui_kiln.backends.inductor.processor import this_processor
from comfyui_kiln.backends.inductor.settings import inductor_settings
from comfyui_kiln.system.cpu_features import cpu_features

INSTRUCTIONS = {
    "avx2": ("AVX2", False, False),
    "avx2_vnni": ("AVX2", False, True),
    "avx512": ("AVX512", False, False),
    "avx512_bf16_vnni": ("AVX512", True, True),
}
NEEDED_FEATURES = {
    "avx512": {"avx512_bw"},
    "avx2_vnni": {"avx_vnni"},
    "avx512_bf16_vnni": {"avx512_bf16", "avx512_vnni"},
}


@functools.cache
def kernels_for(instructions):
    vectors, has_bf16, has_vnni = INSTRUCTIONS[instructions]
    processor = dataclasses.replace(this_processor(), vectors=vectors, has_bf16=has_bf16, has_vnni=has_vnni)
    with config.patch(inductor_settings("wrapper")), Compiler() as compiler:
        return Kernels(compile_kernels(compiler, processor).result())


def pytest_generate_tests(metafunc):
    """VNNI changes only the int8 kernel, so the other tests need not run with it in AVX2."""
    if "kernels" not in metafunc.fixturenames:
        return
    names = [name for name in INSTRUCTIONS if NEEDED_FEATURES.get(name, set()) <= set(cpu_features())]
    names = [name for name in names if name != "avx2_vnni" or "int8" in metafunc.function.__name__]
    metafunc.parametrize("kernels", names, indirect=True)


@pytest.fixture
def kernels(request):
    if not this_processor().is_x86:
        pytest.skip("the kernels need AVX2 or AVX-512")
    return kernels_for(request.param)


@pytest.fixture(scope="session")
def compiler_cache(tmp_path_factory):
    """Empty at first, like a worker's. Its name has a space, as many users' folders do."""
    return tmp_path_factory.mktemp("compiler cache")


@pytest.fixture(autouse=True)
def _like_a_worker(compiler_cache, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(compiler_cache))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(compiler_cache / "triton"))
    torch.manual_seed(0)
    with torch.no_grad():
        yield
