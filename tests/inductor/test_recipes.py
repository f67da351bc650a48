"""Whole builds on the CPU, with the real compiler."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch._inductor.exc import CppCompileError
from torch.nn import functional

from comfyui_kiln.backends import Build, UnsupportedError, builder
from comfyui_kiln.backends.inductor.cpp import Compiler
from comfyui_kiln.backends.inductor.cpu import calls
from comfyui_kiln.backends.inductor.flags import REWRITES
from comfyui_kiln.backends.inductor.library import step_runner
from comfyui_kiln.backends.inductor.pool import POOL
from comfyui_kiln.backends.inductor.processor import this_processor
from comfyui_kiln.backends.ops.attention import as_sdpa, attention
from comfyui_kiln.backends.ops.int8 import with_int8_copies
from comfyui_kiln.worker.precision import lower_precision
from inductor.programs import BACKEND, BLOCK_DYNAMIC, CPU, block, block_inputs, build, error, export, weight
from support.pack import PACK_ROOT

pytestmark = pytest.mark.torch_internals

DRAFT = ["draft"] * this_processor().is_x86


class Artifact(NamedTuple):
    folder: Path
    handle: dict

    def load(self):
        return BACKEND.load(self.folder, self.handle, CPU)


@pytest.fixture(scope="module")
def built():
    return {}


@pytest.fixture(params=["wrapper", pytest.param("aoti", marks=pytest.mark.slow), *DRAFT])
def artifact(request, built, tmp_path, comfyui):
    """`block` with symbolic sizes, built once per recipe."""
    if request.param not in built:
        inputs = block_inputs()
        program = export(block, inputs, BLOCK_DYNAMIC)
        before = program.graph_module.code
        built[request.param] = Artifact(tmp_path, build(program, inputs, request.param, tmp_path))
        assert program.graph_module.code == before, "the next rung gets the same program"
    return built[request.param]


def worst_error(program, function, inputs):
    return max(error(*pair) for pair in zip(program(list(inputs)), function(*inputs), strict=True))


@pytest.mark.parametrize("sizes", [(2, 9, 7, 5), (3, 2, 2, 2), (5, 70, 33, 130)])
def test_seen_and_unseen_sizes_match_eager(artifact, sizes):
    assert worst_error(artifact.load(), block, block_inputs(*sizes)) < 1e-5


@pytest.mark.skipif(not this_processor().is_x86, reason="torch's own kernels are called from Python")
@pytest.mark.parametrize("artifact", ["wrapper"], indirect=True)
def test_a_call_allocates_its_results_and_one_arena_and_enters_c_once(artifact, monkeypatch):
    allocated, entered = [], []

    def allocate(size, stride, dtype):
        allocated.append(size)
        return torch.empty_strided(size, stride, dtype=dtype)

    def counted_runner(library):
        return lambda *tables: entered.append(library) or step_runner(library)(*tables)

    monkeypatch.setattr(POOL, "empty_strided", allocate)
    monkeypatch.setattr(calls, "step_runner", counted_runner)
    program, inputs, threads = artifact.load(), block_inputs(2, 20, 20), torch.get_num_threads()
    try:
        # More threads need larger workspaces.
        for count in (1, 1, 3):
            torch.set_num_threads(count)
            allocated.clear(), entered.clear()
            assert worst_error(program, block, inputs) < 1e-5
            assert (len(allocated), len(entered)) == (3, 1)
    finally:
        torch.set_num_threads(threads)


def test_a_failed_check_within_a_kernel_is_an_exception(tmp_path):
    inputs = [torch.randn(5), torch.tensor([0, 4])]
    flags = ["cpp.dynamic_threads=false"]  # no exception can leave an OpenMP region
    run = Artifact(tmp_path, build(export(lambda x, at: [x[at]], inputs), inputs, "wrapper", tmp_path, flags)).load()
    with pytest.raises(RuntimeError, match="out of bounds"):
        run([inputs[0], torch.tensor([0, 5])])
    assert torch.equal(run(list(inputs))[0], inputs[0][[0, 4]])


def test_a_weight_changed_in_place_is_followed(artifact):
    program, inputs = artifact.load(), block_inputs()
    program(list(inputs))
    for tensor in inputs[2:]:
        tensor.mul_(-0.5)
    assert worst_error(program, block, inputs) < 1e-5


def test_inputs_and_earlier_results_stay_as_they_were(artifact):
    program, inputs = artifact.load(), block_inputs(2, 40, 40)
    held = [*inputs, *program(list(inputs))]
    copies = [tensor.clone() for tensor in held]
    program(block_inputs(2, 40, 40))
    BACKEND.release_memory()
    again = program(list(inputs))
    assert all(map(torch.equal, held, copies))
    assert all(map(torch.equal, again, copies[len(inputs) :]))
    assert all(result.is_contiguous() for result in again)


def test_loading_needs_neither_the_folder_afterwards_nor_writes_to_it(artifact, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    folder = shutil.copytree(artifact.folder, tmp_path_factory.mktemp("copy") / "artifact")
    files = set(folder.rglob("*"))
    program = BACKEND.load(folder, artifact.handle, CPU)
    assert set(folder.rglob("*")) == files
    shutil.rmtree(folder, ignore_errors=sys.platform == "win32")
    assert worst_error(program, block, block_inputs()) < 1e-5


@pytest.mark.slow
def test_a_server_runs_artifacts_without_inductor_or_any_process(tmp_path):
    def layer(rows, matrix):
        return [functional.silu(functional.linear(rows, matrix.float()))]

    inputs, cases = [torch.randn(9, 20), weight(30, 20, dtype=torch.float16)], []
    for recipe in BACKEND.recipes(CPU):
        (folder := tmp_path / recipe.name).mkdir()
        cases.append(
            (str(folder), build(export(layer, inputs), inputs, recipe.name, folder), [*inputs], layer(*inputs))
        )
    torch.save(cases, tmp_path / "cases.pt")
    command = [sys.executable, "-I", Path(__file__).with_name("server.py"), PACK_ROOT, tmp_path / "cases.pt"]
    server = subprocess.run(command, capture_output=True, text=True)
    assert (server.returncode, server.stdout.strip()) == (0, "[]"), server.stderr


def test_bf16_with_fp8_weights(tmp_path):
    inputs = block_inputs(dtype=torch.bfloat16, stored=torch.float8_e4m3fn)
    program = Artifact(tmp_path, build(export(block, inputs), inputs, "wrapper", tmp_path)).load()
    assert worst_error(program, block, inputs) < 2e-2
    with pytest.raises(AssertionError, match="stride"):
        program([inputs[0].contiguous(memory_format=torch.channels_last), *inputs[1:]])


@pytest.mark.parametrize("recipe", ["wrapper", *DRAFT])
def test_a_mask_and_int8_at_unseen_sizes(tmp_path, comfyui, recipe):
    def layer(rows, mask, matrix):
        heads = functional.linear(rows, matrix).unflatten(2, (2, -1)).transpose(1, 2)
        return [(attention if torch.compiler.is_exporting() else as_sdpa)(heads, heads, heads, mask, None, False)]

    def layer_inputs(batch, tokens):
        return [torch.randn(batch, tokens, 16), 5 * torch.randn(batch, 1, tokens), weight(32, 16)]

    inputs = layer_inputs(2, 20)
    program = export(layer, inputs, [(0, 1), (0, 2), ()])
    copies = lower_precision(program, "int8")
    loaded = Artifact(tmp_path, build(program, with_int8_copies(inputs, copies), recipe, tmp_path)).load()

    def run(tensors):
        return loaded(with_int8_copies(tensors, copies))

    assert ("kiln_cpu.attention" in (tmp_path / "wrapper.py").read_text()) == this_processor().is_x86
    for sizes in ((2, 20), (3, 2), (5, 131)):
        assert 1e-4 < worst_error(run, layer, layer_inputs(*sizes)) < 3e-2


def test_a_graph_with_no_heavy_op_gets_no_draft(tmp_path):
    inputs = [torch.randn(4, 8)]
    job = Build(export(lambda rows: [rows.sin()], inputs), inputs, "draft", [], tmp_path, lambda stage: None)
    with pytest.raises(NotImplementedError, match="only repeat"):
        builder("inductor")(job)


def test_flags_turn_the_rewrites_off(tmp_path, comfyui):
    inputs, flags = block_inputs(), [f"rewrite.{name}=false" for name in REWRITES]
    artifact = Artifact(tmp_path, build(export(block, inputs), inputs, "wrapper", tmp_path, flags))
    assert artifact.handle["tuned"] is None
    assert worst_error(artifact.load(), block, inputs) < 1e-5


@pytest.mark.parametrize("recipe", ["wrapper", *DRAFT])
def test_a_view_that_relies_on_a_channels_last_convolution(tmp_path, recipe):
    def project(pixels, filters):
        return [functional.conv2d(pixels.permute(0, 3, 1, 2), filters).permute(0, 2, 3, 1).view(-1, 12)]

    inputs = [torch.randn(2, 5, 6, 8), weight(12, 8, 1, 1)]
    artifact = Artifact(tmp_path, build(export(project, inputs), inputs, recipe, tmp_path))
    assert bool(artifact.handle["tuned"]) == this_processor().is_x86
    assert worst_error(artifact.load(), project, inputs) < 1e-5


def test_a_failed_compilation_says_why_and_is_not_remembered():
    for _ in range(2):
        with Compiler() as compiler, pytest.raises(CppCompileError, match="not today"):
            compiler.standalone_library({"broken.cpp": "#error not today\n"}, "broken.cpp", []).result()


@pytest.mark.parametrize(("device", "target"), [("mps", None), ("cpu", "gfx1100")])
def test_other_devices_and_targets_are_declined(device, target):
    with pytest.raises(UnsupportedError):
        BACKEND.recipes(torch.device(device), target)
