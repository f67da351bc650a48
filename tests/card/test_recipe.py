"""The CUDA `wrapper` recipe on the simulated card: sizes that vary, and tuning."""

import re

import pytest
import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.select_algorithm import AlgorithmSelectorCache

from card import blocks
from card.blocks import Block
from card.device import CUDA, Card
from inductor.programs import BACKEND, BLOCK_DYNAMIC, CPU, block, block_inputs, error, shape_env

pytestmark = pytest.mark.torch_internals

CAN_TUNE = "deterministic" in config.get_config_copy()


def test_one_artifact_serves_other_sizes(card, comfyui):
    import comfy.ldm.modules.attention  # noqa: F401

    varying = Block(block, block_inputs(), BLOCK_DYNAMIC)
    artifact, program = card.build(varying), card.load(varying)
    assert {path.suffix for path in artifact.folder.iterdir()} == {".py", ".cubin"}
    assert "torch.cuda" not in artifact.source
    guards = shape_env(artifact.program).guards
    assert any(str(2**31 - 1) in str(guard.expr) for guard in guards), "32-bit indices are assumed"

    for inputs in (varying.tensors, block_inputs(3, 20, 13, 77)):
        results, _ = card.run(program, inputs)
        assert max(error(*pair) for pair in zip(results, block(*inputs), strict=True)) < 1e-5
    assert {launch[0] for launch in card.log} == {binary["name"] for binary in artifact.handle["binaries"]}


@pytest.mark.skipif(torch.__version__ < "2.16", reason="an older static launcher refuses such kernels itself")
def test_a_kernel_that_needs_more_than_a_plain_launch_is_refused():
    with Card("sm_90") as card, pytest.raises(NotImplementedError, match="programmatic dependent launch"):
        card.build(Block(lambda x: [x.cos()], [torch.empty(4096)]), ["triton.enable_pdl=true"])


@pytest.mark.slow
@pytest.mark.parametrize("use_linear", [False, True], ids=["SD 1.5", "SD 2.1"])
@pytest.mark.parametrize("varying", [(), ((0, 2, 3), (0,))], ids=["static", "dynamic"])
def test_a_transformer_of_a_unet_builds_at_full_size(use_linear, varying):
    sizes = {"channels": 320, "heads": 8, "height": 64, "width": 48, "context": 768}
    transformer = blocks.unet_transformer(**sizes, use_linear=use_linear, dtype=torch.float16, varying=varying)
    with Card("sm_86") as card:
        assert card.build(transformer).handle["binaries"]


@pytest.mark.skipif(not CAN_TUNE, reason="this torch cannot leave reductions untimed")
def test_high_effort_ships_the_pointwise_kernel_that_was_timed_fastest(monkeypatch):
    """The timings are pretended too."""
    fastest, timed = 256, set()
    kernels = Block(lambda x, y: [x.sin(), y.sum(1)], [torch.empty(1 << 20), torch.empty(4096, 4096)])

    def time_kernel(autotuner, candidate, *_, **__):
        timed.add(autotuner.heuristic_type.name)
        return 1.0 + abs(candidate.config.kwargs["XBLOCK"] - fastest)

    def grids(flags):
        with Card(computes=False) as card:
            card.run(card.load(kernels, flags), kernels.tensors)
        return {re.match("triton_([a-z]+)", name)[1]: (programs, threads) for name, programs, threads, *_ in card.log}

    monkeypatch.setattr(CachingAutotuner, "bench", time_kernel)
    monkeypatch.setattr(CudaInterface, "exchange_device", lambda _: 0)
    monkeypatch.setattr(CudaInterface, "maybe_exchange_device", lambda _: 0)
    monkeypatch.setattr(AlgorithmSelectorCache, "generate_example_value", lambda size, *_: torch.empty(size))
    plain = grids(())
    assert not timed
    tuned = grids(BACKEND.recipes(CUDA)[0].tuning)
    assert timed == {"POINTWISE"}
    assert plain["poi"][0] != tuned["poi"][0] == (1 << 20) // fastest
    assert plain["red"] == tuned["red"]


def test_only_a_gpu_has_tuning_flags():
    assert {bool(recipe.tuning) for recipe in BACKEND.recipes(CUDA)} == {CAN_TUNE}
    assert not any(recipe.tuning for recipe in BACKEND.recipes(CPU))


def test_the_key_names_the_card_and_its_index(card):
    first, second = (BACKEND.key_parts(torch.device("cuda", index)) for index in (0, 1))
    assert first["gpu"] == "sm_89"
    assert first != second
