"""Real engines from TensorRT for RTX, built in a worker that sees no card. None of them runs."""

import time

import pytest
import torch

from comfyui_kiln.backends.tensorrt.backend import RECIPES
from comfyui_kiln.backends.tensorrt.gpu import RTX_ARCHITECTURES
from comfyui_kiln.backends.tensorrt.packages import is_rtx
from comfyui_kiln.contract import messages
from comfyui_kiln.contract.card import typical_card
from comfyui_kiln.contract.sizes import sizes_fit
from comfyui_kiln.runtime.builds.worker_process import WorkerProcess, setup_for
from comfyui_kiln.watchdog import Limits
from support import build_requests as requests

pytestmark = pytest.mark.skipif(not is_rtx() or torch.version.cuda is None, reason="needs TensorRT for RTX")
slow = pytest.mark.slow

LIMITS = Limits(900, 12 << 30, 300)
FUSED, DECOMPOSED, PLAIN = RECIPES
HALF, BF16 = torch.float16, torch.bfloat16
# Each block's request, and which sizes of its inputs vary.
BLOCKS = {
    "flux": (requests.flux, [[1], [1], [], [2]]),
    "wan": (lambda dtype: requests.wan(dtype=dtype), [[1], [], [1], []]),
    "residual": (requests.unet_residual, [[0, 2, 3], [0]]),
    "transformer": (requests.unet_transformer, [[0, 2, 3], [0, 1]]),
    "masked attention": (lambda dtype: requests.masked_attention(dtype, None), [[1], [1], [2]]),
    "masked upcast attention": (requests.masked_attention, [[1], [1], [2]]),
    "vae attention": (lambda dtype: requests.vae_attention(dtype=dtype), [[2, 3]]),
    "narrow vae attention": (lambda dtype: requests.vae_attention(64, dtype), [[2, 3]]),
}
WIDE_BLOCKS = {
    "Flux": (lambda: requests.flux(BF16, 3072, 24, 4096, 512), BLOCKS["flux"][1]),
    "Wan 14B": (lambda: requests.wan(5120, 40, 13824, 32760, HALF), BLOCKS["wan"][1]),
    "SDXL": (lambda: requests.sdxl_transformer(HALF), BLOCKS["transformer"][1]),
}


def start_worker(comfyui, folder):
    return WorkerProcess(setup_for({"card": requests.CARD}, {"comfyui": str(comfyui), "arguments": {}}), folder)


@pytest.fixture(scope="module")
def worker(tmp_path_factory, comfyui):
    with start_worker(comfyui, tmp_path_factory.mktemp("worker")) as started:
        yield started


def build(worker, request, dynamic=None, recipe=FUSED, flags=(), target="sm_89", **watching):
    fields = {"backend": "tensorrt", "recipe": recipe.name, "flags": [*recipe.flags, *flags]}
    task = requests.task_for(requests.on_gpu(request), dynamic, card=typical_card(target), **fields)
    return worker.run(task, LIMITS, **watching)


def engine_of(answer):
    assert answer.kind is None and "handle" in answer.record, f"{answer.cause}{answer.record}\n{answer.log}"
    (file,) = (answer.folder / messages.ARTIFACT).iterdir()
    assert file.read_bytes().startswith(b"vtrt")
    return file.read_bytes()


def quick_or_slow(cases, *quick):
    return [pytest.param(*case, marks=() if case in quick else slow, id="-".join(map(str, case))) for case in cases]


@pytest.mark.parametrize(
    ("block", "dtype"),
    quick_or_slow(
        [(block, dtype) for block in BLOCKS for dtype in (HALF, BF16, torch.float32)],
        ("flux", BF16),
        ("masked upcast attention", HALF),
    ),
)
def test_the_first_recipe_builds_for_the_sizes_that_the_guards_admit(worker, block, dtype):
    make_request, dynamic = BLOCKS[block]
    request = make_request(dtype)
    answer = build(worker, request, dynamic)
    engine_of(answer)
    bound = [binding for _, binding in answer.record["handle"]["inputs"]]
    assert [each["dtype"] for each in bound] == [dtype for _, dtype in (*request["inputs"], *request["weights"])]
    smallest, largest = ([each[end] for each in bound[: len(dynamic)]] for end in ("smallest", "largest"))
    guards = answer.record["guards"]["sizes"]
    assert smallest != largest and sizes_fit(guards, smallest) and sizes_fit(guards, largest)
    beyond = [
        [2 * size if at in varying else size for at, size in enumerate(shape)]
        for shape, varying in zip(largest, dynamic, strict=True)
    ]
    assert not sizes_fit(guards, beyond)
    assert "trial" in answer.record, "the server must not load it before its trial on the card"


@slow
@pytest.mark.parametrize("recipe", [DECOMPOSED, PLAIN], ids=lambda recipe: recipe.name)
@pytest.mark.parametrize("block", ["flux", "masked upcast attention"])
def test_the_later_recipes_build_too(worker, block, recipe):
    engine_of(build(worker, BLOCKS[block][0](HALF), recipe=recipe))


@slow
def test_each_architecture_gets_its_own_engine(worker):
    engines = {engine_of(build(worker, requests.unet_residual(HALF), target=each)) for each in RTX_ARCHITECTURES}
    assert len(engines) == len(RTX_ARCHITECTURES)


def test_a_failure_names_its_cause(worker):
    answer = build(worker, requests.unet_residual(HALF), flags=["tiling_optimization_level=most"])
    assert answer.kind == "compiler" and "Invalid tiling optimization level: most" in answer.cause


@slow
@pytest.mark.parametrize("name", WIDE_BLOCKS)
def test_a_block_at_full_width(tmp_path, comfyui, name):
    """With -rP it prints the figures of docs/tensorrt.md."""
    make_request, dynamic = WIDE_BLOCKS[name]
    memory = []
    with start_worker(comfyui, tmp_path) as worker:
        engine_of(build(worker, requests.unet_residual(HALF)))
        started = time.perf_counter()
        answer = build(worker, make_request(), dynamic, on_progress=lambda _, usage: memory.append(usage.memory_bytes))
        seconds, size = time.perf_counter() - started, len(engine_of(answer))
    print(f"{name}: {seconds:.0f} s, {max(memory) / 2**30:.1f} GB of RAM, an engine of {size / 2**20:.1f} MB")
