"""The choice among torch's attention kernels, whose times and faults the simulated card makes up."""

import functools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from card import blocks
from card.attention import NAMES, pytorch_attention
from card.device import CUDA, Card
from comfyui_kiln.backends.ops.attention import run_chosen_kernel
from comfyui_kiln.backends.ops.fastest_attention import KERNELS, Chooser
from comfyui_kiln.runtime.artifacts.cache import Cache
from comfyui_kiln.runtime.artifacts.history import History
from comfyui_kiln.runtime.settings import load_settings
from inductor.programs import error

pytestmark = [pytest.mark.torch_internals, pytest.mark.usefixtures("comfy_attention")]


@pytest.fixture
def comfy_attention(comfyui):
    from comfy.ldm.modules import attention

    return attention


def tensors(tokens=9, width=16, dtype=torch.float16):
    return [torch.randn(2, count, 3, width, dtype=dtype).transpose(1, 2) for count in (tokens, 5, 5)]


def attend(card, chooser, qkv, mask=None, scale=None):
    """The kernels that one call ran, and its waits. Its result must be right."""
    card.attention.calls.clear()
    with card.counting() as counts:
        result = chooser.attend(*qkv, mask, scale, False)
    assert result.is_contiguous()
    with pytorch_attention():
        assert error(result, run_chosen_kernel(*qkv, mask, scale, False)) < 2e-3
    return list(card.attention.calls), counts.synchronisations


def choice(card, qkv=None, chooser=None):
    """What the second call runs, which must wait for nothing. Nothing stands for ComfyUI's own function."""
    chooser, qkv = chooser or Chooser(), qkv or tensors()
    first, _ = attend(card, chooser, qkv)
    second, waits = attend(card, chooser, qkv)
    assert waits == 0
    assert first[-1:] == second or not second, "the first call gives the bits that later ones will"
    return second


def last_bits(result):
    return result * (1 + 2**-10)


def raising(kind):
    def effect(_):
        raise kind("made up")

    return effect


@pytest.mark.parametrize(
    ("milliseconds", "winner"),
    [
        ((1.0, 0.7, 2.0), "cudnn"),
        ((1.0, 0.8, 0.5), "efficient"),
        ((1.0, 0.95, 2.0), "flash"),
        ((900.0, 700.0, 2000.0), "cudnn"),
    ],
)
def test_a_kernel_wins_by_a_clear_margin(card, milliseconds, winner):
    card.attention.milliseconds = dict(zip(NAMES, milliseconds, strict=True))
    assert choice(card) == [winner]


def test_a_close_race_goes_to_the_kernel_that_gives_comfyuis_bits(card):
    card.attention.milliseconds["flash"], card.attention.effects["flash"] = 0.95, last_bits
    assert choice(card) == ["cudnn"]


def test_a_long_call_is_timed_once(card):
    card.attention.milliseconds = dict.fromkeys(NAMES, 500.0)
    assert attend(card, Chooser(), tensors())[0].count("efficient") == 2


@pytest.mark.parametrize(
    "fault", [lambda result: result.flip(2), lambda result: result * torch.nan, raising(RuntimeError)]
)
def test_a_faulty_kernel_is_passed_over(card, fault):
    card.attention.milliseconds, card.attention.effects["cudnn"] = {"flash": 1.0, "cudnn": 0.1, "efficient": 0.5}, fault
    assert choice(card) == ["efficient"]
    card.attention.effects = dict.fromkeys(NAMES, fault)
    assert choice(card) == []


def test_each_range_of_sizes_and_each_dtype_has_its_own_choice(card):
    chooser = Chooser()
    assert choice(card, chooser=chooser) == ["flash"]
    card.attention.milliseconds["cudnn"] = 0.5
    assert choice(card, tensors(tokens=17), chooser) == ["cudnn"]
    assert choice(card, tensors(dtype=torch.float32), chooser) == ["efficient"]
    assert choice(card, chooser=chooser) == ["flash"]


def test_another_length_in_the_range_is_compared_and_not_timed(card):
    chooser, card.attention.milliseconds["cudnn"] = Chooser(), 0.5
    assert choice(card, chooser=chooser) == ["cudnn"]
    card.attention.milliseconds["efficient"] = 0.1
    for tokens in range(10, 16):
        assert attend(card, chooser, tensors(tokens))[0] == ["cudnn", "cudnn"]
    card.attention.effects["cudnn"] = torch.neg
    assert choice(card, tensors(16), chooser) == []


def test_a_chooser_that_forgot_times_again(card):
    chooser = Chooser()
    assert choice(card, chooser=chooser) == ["flash"]
    card.attention.milliseconds["cudnn"] = 0.5
    chooser.forget()
    assert choice(card, chooser=chooser) == ["cudnn"]


def test_a_scale_counts_as_it_does_in_comfyui(card):
    """Older versions ignore it."""
    chooser = Chooser()
    for scale in (None, 2.0, 2.0):
        attend(card, chooser, tensors(), scale=scale)


def test_nothing_is_tried_during_a_capture_or_decided_on_nan(card, monkeypatch):
    chooser, qkv = Chooser(), tensors()
    card.attention.milliseconds["cudnn"] = 0.5
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert attend(card, chooser, qkv) == ([], 0)
    with card.counting():
        chooser.attend(qkv[0] * torch.nan, *qkv[1:], None, None, False)
    assert choice(card, qkv, chooser) == ["cudnn"]
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert attend(card, chooser, qkv) == (["cudnn"], 0)


def test_what_needs_comfyuis_preparation_stays_with_it(card, comfy_attention, monkeypatch):
    assert attend(card, Chooser(), tensors(), mask=torch.randn(9, 5).half()) == ([], 0)
    assert attend(card, Chooser(), tensors(width=12)) == ([], 0)
    monkeypatch.setattr(comfy_attention, "SDP_BATCH_LIMIT", 1)
    assert attend(card, Chooser(), tensors()) == ([], 0)


@pytest.mark.parametrize("chosen", ["split", "wrapped", "torch", "ops"])
def test_the_users_kernel_stays_though_it_comes_late(card, comfy_attention, monkeypatch, chosen):
    import comfy.ops

    chooser, used = Chooser(), []
    assert choice(card, chooser=chooser) == ["flash"]
    owner, name, original = {
        "split": (comfy_attention, "optimized_attention", comfy_attention.attention_split),
        "wrapped": (comfy_attention, "optimized_attention", comfy_attention.attention_pytorch),
        "torch": (functional, "scaled_dot_product_attention", functional.scaled_dot_product_attention),
        "ops": (comfy.ops, "scaled_dot_product_attention", comfy.ops.scaled_dot_product_attention),
    }[chosen]

    @functools.wraps(original)
    def foreign(*args, **kwargs):
        used.append(True)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, original if chosen == "split" else foreign)
    card.attention.calls.clear()
    with card.counting():
        chooser.attend(*tensors(), None, None, False)
    assert (card.attention.calls, bool(used)) == ([], chosen != "split")


def test_a_kernel_that_was_disabled_in_torch_is_dropped(card):
    chooser, card.attention.milliseconds["cudnn"] = Chooser(), 0.5
    assert choice(card, chooser=chooser) == ["cudnn"]
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        assert choice(card, chooser=chooser) == ["flash"]
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def test_a_choice_outlasts_a_restart_while_its_kernel_is_right(card, tmp_path):
    def after_restart(tokens=9):
        chooser, cache = Chooser(), Cache(load_settings(tmp_path), tmp_path, tmp_path)
        chooser.notes = History(cache)
        try:
            return choice(card, tensors(tokens), chooser)
        finally:
            cache.close()

    card.attention.milliseconds["cudnn"], card.attention.effects["cudnn"] = 0.5, raising(torch.OutOfMemoryError)
    assert after_restart() == ["flash"]
    card.attention.effects.clear()
    assert after_restart() == ["cudnn"]
    card.attention.milliseconds["efficient"] = 0.1
    assert after_restart() == after_restart(tokens=12) == ["cudnn"]
    assert len(list(tmp_path.glob("v1/notes/*/*"))) == 1
    card.attention.effects["cudnn"] = torch.neg
    assert after_restart() == []


@pytest.mark.parametrize("name", NAMES)
def test_torchs_own_op_takes_the_call(name):
    with FakeTensorMode():
        q, k = (torch.empty(2, 3, tokens, 16, dtype=torch.float16, device=CUDA) for tokens in (9, 5))
        assert KERNELS[name](q, k, k, 0.3).shape == (2, 9, 3, 16)


@pytest.mark.parametrize("is_on", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_artifact_calls_the_kernel_itself_and_copies_nothing(is_on):
    block = blocks.flux()
    with Card(blocks.USUAL_CARDS[blocks.flux], computes=False) as card:
        program = card.load(block, () if is_on else ["rewrite.fastest_attention=false"])
        card.run(program, block.tensors)
        card.attention.calls.clear()
        _, counts = card.run(program, block.tensors)
    copies = [kernel for kernel in counts.kernels if kernel.name in ("reshape", "contiguous")]
    assert (card.attention.calls, len(copies)) == ((["efficient"], 0) if is_on else ([], 1))
