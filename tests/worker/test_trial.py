"""The two halves of a GPU build in a real worker: the first as on a card, and the second on the CPU."""

import math

import pytest
import torch
from torch import nn

from comfyui_kiln.contract import messages
from comfyui_kiln.contract.code import fingerprint
from comfyui_kiln.contract.sizes import sizes_fit
from comfyui_kiln.runtime.builds.kinds import WORKER_RAM_BYTES
from comfyui_kiln.runtime.builds.worker_process import WorkerProcess, setup_for
from comfyui_kiln.watchdog import Limits
from comfyui_kiln.worker import job, trial
from comfyui_kiln.worker.errors import MismatchError
from comfyui_kiln.worker.examples import shared_weights
from comfyui_kiln.worker.trace import Trace
from inductor.programs import BACKEND, error
from support import build_requests as requests
from support.cubins import architecture_of

pytestmark = pytest.mark.torch_internals

LIMITS = Limits(600, 8 << 30, 120)
needs_cuda_torch = pytest.mark.skipif(torch.version.cuda is None, reason="this torch has no CUDA support")


@needs_cuda_torch
def test_a_worker_builds_for_a_card_that_it_cannot_see(tmp_path, comfyui):
    import comfy.ops

    pytest.importorskip("triton")
    task = requests.task_for(requests.on_gpu(requests.vae_attention(dtype=torch.bfloat16)), card=requests.CARD)
    with WorkerProcess(setup_for(task, {"comfyui": str(comfyui), "arguments": {"cpu": True}}), tmp_path) as worker:
        answer = worker.run(task, LIMITS)
        assert answer.kind is None, answer.log
        cubins = list((answer.folder / messages.ARTIFACT).glob("*.cubin"))
        assert cubins and all(architecture_of(cubin.read_bytes()) == "sm_89" for cubin in cubins)
        assert "trial" not in (answer.folder / messages.STAGES).read_text()
        assert worker.idle_bytes < WORKER_RAM_BYTES
    assert answer.record["trial"]["shapes"] == [[1, 512, 4, 4]]
    # A newer ComfyUI defines this function in one way on a CPU, and in another on a card.
    if hasattr(comfy.ops, "repeat_kv_for_gqa") and not torch.cuda.is_available():
        (mark,) = (mark for _, path, mark in answer.record["guards"]["code"] if path.startswith("comfy.ops.scaled_dot"))
        assert mark != fingerprint(comfy.ops.scaled_dot_product_attention)


def built_without_card(folder, request, dynamic=None, **fields):
    pytest.importorskip("triton")
    task = requests.task_for(requests.on_gpu(request), dynamic, card=requests.CARD, **fields)
    return job.run(task, folder, lambda stage: None)


@pytest.mark.slow
@needs_cuda_torch
def test_the_compilers_own_assumptions_leave_room_for_a_small_trial(tmp_path):
    record = built_without_card(tmp_path, requests.wan(5120, 40, 13824, 32760, torch.bfloat16), [[1], [], [1], []])
    assert sizes_fit(record["guards"]["sizes"], record["trial"]["shapes"])
    assert record["trial"]["trial_bytes"] < 0.6 * 2**30 < record["trial"]["timing_bytes"] / 4


@pytest.mark.slow
@needs_cuda_torch
@pytest.mark.parametrize(
    ("block", "fields"),
    [
        ("unet_residual", {}),
        ("unet_residual", {"cut": [2, 6]}),
        ("unet_transformer", {"precision": "int8"}),
        ("unet_transformer", {"any_batch": True, "dynamic": [[0, 1, 2, 3], [0, 1, 2]]}),
    ],
    ids=["convolutions", "a range for bisect", "int8", "any batch"],
)
def test_other_kinds_of_build_need_no_card(tmp_path, block, fields):
    built_without_card(tmp_path, getattr(requests, block)(torch.bfloat16), **fields)
    assert list(tmp_path.rglob("*.cubin"))


@pytest.mark.slow
@needs_cuda_torch
def test_what_was_built_without_the_card_gives_eagers_values_on_the_simulated_one(tmp_path):
    pytest.importorskip("triton")
    from card.counts import Counts
    from card.device import CUDA, Card, OnHost

    request = requests.flux()
    with torch.no_grad():
        expected = (trace := Trace(request, shares_weights=True)).run_eager()
    with Card("sm_89") as card:
        handle = built_without_card(tmp_path, request)["handle"]
        with OnHost(Counts()):
            program = BACKEND.load(tmp_path / messages.ARTIFACT, handle, CUDA)
        results, counts = card.run(program, [*trace.inputs, *trace.weights])
    assert counts.kernels
    assert max(error(*pair) for pair in zip(results, expected, strict=True)) < 1e-5


def test_a_trial_runs_the_artifact_at_the_planned_size_and_tells_a_wrong_one(tmp_path):
    request = requests.request_for(nn.Linear(8, 8), input=(2, 1000, 8))
    handle = job.run(requests.task_for(request, [[1]]), tmp_path, lambda stage: None)["handle"]
    task = {
        "backend": "inductor",
        "handle": handle,
        "trial": {"shapes": [[2, 9, 8]]},
        "precision": "model",
        "int8_copies": [],
    }
    # No machine has the memory for the call's own size.
    huge = {**request, "inputs": [([2, 1 << 40, 8], "float32")]}
    assert trial.run({**task, "request": huge}, tmp_path, lambda stage: None) == {}

    with pytest.MonkeyPatch.context() as patch, pytest.raises(MismatchError, match="differs from eager"):
        patch.setattr(nn.Linear, "forward", lambda self, input: input @ self.weight + self.bias)
        trial.run({**task, "request": request}, tmp_path, lambda stage: None)


def test_shared_weights_differ_and_keep_their_scale_in_the_memory_of_the_largest():
    layouts = [([256, 64], "float32")] * 8 + [([64], "float32")] * 2 + [([8, 4, 3, 3], "float16"), ([], "float32")]
    weights = shared_weights(layouts, torch.device("cpu"))
    assert [(list(each.shape), str(each.dtype)[6:]) for each in weights] == layouts
    assert all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in weights)
    assert len({float(each.flatten()[0]) for each in weights}) == len(weights)
    assert all(math.isclose(each.var(), 1 / 64, rel_tol=0.1) for each in weights[:8])
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in weights}
    assert sum(storages.values()) < 1.2 * weights[0].nbytes
