"""The CUDA `wrapper` recipe without a GPU: real lowering and cubins for a pretended card, and recorded launches."""

import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, cpp_builder
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.select_algorithm import AlgorithmSelectorCache
from torch._subclasses import FakeTensorMode

from comfyui_kiln.worker.stand_ins import StandIns
from inductor.programs import BACKEND, BLOCK_DYNAMIC, CPU, block, block_inputs, build, export, shape_env
from inductor.real_launcher import STREAM, run_on_host_memory
from support.blocks import with_weights_as_inputs

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.torch_internals,
    pytest.mark.skipif(torch.version.cuda is None, reason="this torch has no CUDA support"),
]

CUDA = torch.device("cuda", 0)
CARD = types.SimpleNamespace(
    name="pretended",
    major=8,
    minor=6,
    multi_processor_count=82,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=1536,
    max_threads_per_block=1024,
    warp_size=32,
)
CAN_TUNE = "deterministic" in config.get_config_copy()
PARAMETER_BYTES = {"O": 8, "l": 8, "i": 4}


class Launcher:
    """Stands in for torch's static launcher, and checks each launch against the parameters that its cubin declares."""

    def __init__(self):
        self.blocks, self.kinds, self.launches = {}, {}, []

    def _load_kernel(self, file, name, shared_bytes, device):
        dump = subprocess.run([triton.knobs.nvidia.cuobjdump.path, "-elf", file], capture_output=True, text=True).stdout
        assert f".text.{name}" in dump
        sizes = re.findall(r"Ordinal\s*:\s*(\w+)\s+Offset\s*:\s*\w+\s+Size\s*:\s*(\w+)", dump)
        function = name, [size for _, size in sorted((int(a, 16), int(b, 16)) for a, b in sizes)]
        return (None, function, 0, 0) if torch.__version__ >= "2.14" else (function, 0, 0)

    def _launch_kernel(self, function, x, y, z, warps, shared_bytes, kinds, arguments, stream):
        name, parameter_bytes = function
        assert [PARAMETER_BYTES[kind] for kind in kinds] == parameter_bytes
        for kind, argument in zip(kinds, arguments, strict=True):
            assert isinstance(argument, torch.Tensor | None if kind == "O" else int)
        assert stream == STREAM
        self.blocks[name], self.kinds[name] = x * y * z, kinds
        values = [value if isinstance(value, int) else value is not None for value in arguments]
        self.launches.append([name, x * y * z, warps * CARD.warp_size, stream, values])


@pytest.fixture
def launcher(monkeypatch):
    def no_compiler():
        raise AssertionError("this recipe must not need a C++ compiler")

    monkeypatch.setattr(cpp_builder, "get_cpp_compiler", no_compiler)
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        monkeypatch.setattr(owner, "get_device_properties", lambda *_: CARD)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (CARD.major, CARD.minor))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr("torch._inductor.scheduler.has_triton", lambda: True)
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "PRETENDED")
    monkeypatch.setattr(torch._C, "_StaticCudaLauncher", launcher := Launcher())
    monkeypatch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
    yield launcher
    DeviceProperties.create.cache_clear()


def test_kernels_become_cubins_that_the_wrapper_launches(launcher, tmp_path, monkeypatch, comfyui):
    real = block_inputs()
    with FakeTensorMode():
        inputs = [torch.empty(tensor.shape, dtype=tensor.dtype, device=CUDA) for tensor in real]
    program = export(block, inputs, BLOCK_DYNAMIC)
    handle = build(program, inputs, "wrapper", tmp_path)

    assert {path.suffix for path in tmp_path.iterdir()} == {".py", ".cubin"}
    source = Path(tmp_path, "wrapper.py").read_text()
    assert "kiln_attention(" in source
    assert "torch.cuda" not in source
    assert any(str(2**31 - 1) in str(guard.expr) for guard in shape_env(program).guards), "32-bit indices are assumed"

    run_on_host_memory(monkeypatch)
    run = BACKEND.load(tmp_path, handle, CUDA)
    run(real)
    small = dict(launcher.blocks)
    large = block_inputs(4, 40, 30, 77)
    assert [result.shape for result in run(list(large))] == [result.shape for result in block(*large)]
    assert set(small) == {binary["name"] for binary in handle["binaries"]}
    assert sum(launcher.blocks.values()) > sum(small.values()) > 0


@pytest.mark.skipif(sys.platform != "linux", reason="the driver's stand-in is a Linux library")
def test_torchs_own_launcher_hands_the_driver_what_each_cubin_declares(launcher, tmp_path, monkeypatch):
    """`Launcher` knows the cubins, and only pretends torch's calling convention. This holds the two together."""
    real = [torch.randn(300, 70), torch.randn(70)]
    with FakeTensorMode():
        inputs = [torch.empty(tensor.shape, device=CUDA) for tensor in real]
    program = export(lambda x, y: [(x + y).sin(), x.cumsum(1), x.amax(0)], inputs, [(0,), ()])
    handle = build(program, inputs, "wrapper", tmp_path)
    run_on_host_memory(monkeypatch)
    BACKEND.load(tmp_path, handle, CUDA)(list(real))

    here, driver = Path(__file__).parent, tmp_path / "libcuda.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-Wl,-soname,{driver.name}", "-o", driver, here / "driver.c"], check=True
    )
    torch.save((str(tmp_path), handle, real, launcher.kinds), tmp_path / "case.pt")
    command = [sys.executable, here / "real_launcher.py", driver, tmp_path / "case.pt"]
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    ran = subprocess.run(command, env={**os.environ, "LD_LIBRARY_PATH": search_path}, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert len(launcher.launches) >= 2
    assert json.loads(ran.stdout) == launcher.launches


@pytest.mark.skipif(torch.__version__ < "2.16", reason="an older static launcher refuses such kernels itself")
def test_a_kernel_that_needs_more_than_a_plain_launch_is_refused(launcher, tmp_path, monkeypatch):
    monkeypatch.setattr(CARD, "major", 9)
    monkeypatch.setattr(CARD, "minor", 0)
    with FakeTensorMode():
        inputs = [torch.empty(4096, device=CUDA)]
    with pytest.raises(NotImplementedError, match="programmatic dependent launch"):
        build(export(lambda x: [x.cos()], inputs), inputs, "wrapper", tmp_path, ["triton.enable_pdl=true"])


@pytest.mark.parametrize("use_linear", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["SD 1.5", "SD 2.1"])
@pytest.mark.parametrize("varying", [(), pytest.param((0, 2, 3), marks=pytest.mark.slow)], ids=["static", "dynamic"])
def test_a_whole_transformer_of_a_unet_builds(launcher, tmp_path, comfyui, use_linear, varying):
    from comfy.ldm.modules.attention import SpatialTransformer
    from comfy.ops import disable_weight_init

    module = SpatialTransformer(320, 8, 40, context_dim=768, use_linear=use_linear, operations=disable_weight_init)
    transformer, weights = with_weights_as_inputs(module, {})
    sizes = [(2, 320, 64, 48), (2, 77, 768), *weights]
    with FakeTensorMode():
        inputs = [torch.empty(size, dtype=torch.float16, device=CUDA) for size in sizes]
    with StandIns().installed():
        program = export(transformer, inputs, [varying, varying[:1], *[()] * len(weights)])
    assert build(program, inputs, "wrapper", tmp_path)["binaries"]
    assert Path(tmp_path, "wrapper.py").read_text().count("kiln_attention(") == 2


@pytest.mark.skipif(not CAN_TUNE, reason="this torch cannot leave reductions untimed")
def test_high_effort_ships_the_pointwise_kernel_that_was_timed_fastest(launcher, tmp_path, monkeypatch):
    """The timings are pretended too."""
    fastest, timed = 256, set()

    def time_kernel(autotuner, candidate, *_, **__):
        timed.add(autotuner.heuristic_type.name)
        return 1.0 + abs(candidate.config.kwargs["XBLOCK"] - fastest)

    def block_sizes(flags):
        (folder := tmp_path / str(len(flags))).mkdir()
        build(export(lambda x, y: [x.sin(), y.sum(1)], inputs), inputs, "wrapper", folder, flags)
        source = (folder / "wrapper.py").read_text()
        return re.findall(r"def triton_poi.*\n.*-\(?(\d+)", source), re.findall(r"def triton_red.*\n.*", source)

    with FakeTensorMode():
        inputs = [torch.empty(1 << 20, device=CUDA), torch.empty(4096, 4096, device=CUDA)]
    run_on_host_memory(monkeypatch)
    monkeypatch.setattr(CachingAutotuner, "bench", time_kernel)
    monkeypatch.setattr(CudaInterface, "exchange_device", lambda _: 0)
    monkeypatch.setattr(CudaInterface, "maybe_exchange_device", lambda _: 0)
    monkeypatch.setattr(AlgorithmSelectorCache, "generate_example_value", lambda size, *_: torch.empty(size))
    plain = block_sizes(())
    assert not timed
    tuned = block_sizes(BACKEND.recipes(CUDA)[0].tuning)
    assert timed == {"POINTWISE"}
    assert plain[0] != tuned[0] == [str(fastest)]
    assert plain[1] == tuned[1] != []


def test_only_a_gpu_has_tuning_flags():
    assert {bool(recipe.tuning) for recipe in BACKEND.recipes(CUDA)} == {CAN_TUNE}
    assert not any(recipe.tuning for recipe in BACKEND.recipes(CPU))


def test_the_key_names_the_card_and_its_index(launcher):
    first, second = (BACKEND.key_parts(torch.device("cuda", index)) for index in (0, 1))
    assert first["gpu"] == "sm_86"
    assert first != second
