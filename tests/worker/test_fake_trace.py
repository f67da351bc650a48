"""A trace on fake CUDA tensors must find what a trace on real ones does."""

import pytest
import torch
from torch import nn

from comfyui_kiln.backends.described_card import answering_for
from comfyui_kiln.backends.ops.opaque_linear import CALL_LAYERS
from comfyui_kiln.contract import Uncompilable
from comfyui_kiln.runtime.artifacts.cache import GB
from comfyui_kiln.worker.size_guards import size_guards
from comfyui_kiln.worker.torch_attention import refuse_open_choice
from comfyui_kiln.worker.trace import Trace
from comfyui_kiln.worker.trial_plan import SMALL_BYTES, plan_trial
from support import build_requests as requests

pytestmark = pytest.mark.skipif(
    torch.version.cuda is None or torch.cuda.is_available(), reason="it takes a CUDA build of torch that sees no card"
)


@torch.no_grad()
def traced(request, dynamic=None, *, is_fake=True):
    with answering_for(requests.CARD, 0):
        trace = Trace(requests.on_gpu(request) if is_fake else request, is_fake=is_fake)
        trace.run_eager()
        return trace, trace.export(dynamic or [[] for _ in request["inputs"]])


def operations(program):
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize(
    "block",
    ["flux", *(pytest.param(name, marks=pytest.mark.slow) for name in ("wan", "unet_residual", "unet_transformer"))],
)
def test_it_finds_the_same_graph_guards_and_writes(block):
    request = getattr(requests, block)()
    (real, real_program), (fake, fake_program) = traced(request, is_fake=False), traced(request)
    assert fake.inputs[0].is_cuda and not torch.cuda.is_initialized()
    assert operations(fake_program) == operations(real_program)
    assert fake.guards() == real.guards() and fake.guards()["code"]
    assert (fake.results, fake.casts(fake_program)) == (real.results, real.casts(real_program))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, input: input if input.sum() > 0 else -input, "depends on the values"),
        (lambda self, input: setattr(self, "last", input) or input + 1, "keeps state"),
    ],
    ids=["values", "state"],
)
def test_it_declines_what_a_real_run_would(monkeypatch, forward, reason):
    request = requests.request_for(nn.SiLU(), input=(2, 4, 8))
    monkeypatch.setattr(nn.SiLU, "forward", forward)
    for is_fake in (False, True):
        with pytest.raises(Uncompilable, match=reason):
            traced(request, is_fake=is_fake)


def test_layers_that_stay_with_the_server_get_weights_of_their_own_in_the_memory_of_one():
    request = requests.request_for(nn.Sequential(nn.SiLU()), input=(1, 4, 512))
    layer = {"opaque": [512, 512], "has": ["weight"]}
    request["skeleton"] = {**request["skeleton"], "children": [(str(number), layer) for number in range(4)]}
    trace, _ = traced(request, is_fake=False)
    assert len({float(layer(trace.inputs[0]).sum()) for layer in CALL_LAYERS.get()}) == 4
    assert 1 << 20 < plan_trial(traced(request)[1], request, [])["trial_bytes"] < 1.1 * (1 << 20)


def test_torchs_own_attention_never_becomes_the_unfused_kernel():
    wide = operations(traced(requests.vae_attention(512, torch.bfloat16))[1])
    assert "aten._scaled_dot_product_efficient_attention.default" in wide
    with pytest.raises(NotImplementedError, match="only the card can choose"):
        refuse_open_choice(traced(requests.vae_attention(64, torch.bfloat16))[1])


def test_a_large_block_is_tried_at_a_small_size_if_its_artifact_takes_one():
    """Wan 14B at 832×480 with 81 frames."""
    request = requests.wan(5120, 40, 13824, 32760, torch.bfloat16)
    shapes = [shape for shape, _ in request["inputs"]]
    _, program = traced(request, [[1], [], [1], []])
    small = plan_trial(program, request, size_guards(program, shapes))
    assert small["shapes"][0][1] == small["shapes"][2][1] < 2048
    assert small["trial_bytes"] < 0.3 * GB + SMALL_BYTES

    exact = plan_trial(program, request, [("Equality", ("size", 0, 1), 32760)])
    assert exact["shapes"] == shapes
    # The two tensors around the feed-forward's activation are 1.7 GB.
    assert 2 * GB < exact["trial_bytes"] == small["timing_bytes"] < 6 * GB
