import contextlib

import pytest
import torch
from torch import nn

X, Y, OPTIONS = torch.ones(1, 2, 3), torch.zeros(1, 2, 3), {"block_index": 1}


class Block(nn.Module):
    def forward(self, x, context=None, transformer_options=None, scale=1):
        return x


CALLS = [
    ((X, Y), {}),
    ((X, X), {}),
    ((X, None), {}),
    ((X,), {"context": Y}),
    ((), {"context": Y, "x": X}),
    ((X, Y, OPTIONS), {}),
    ((X, Y), {"transformer_options": OPTIONS}),
    ((X, [Y, X]), {}),
    ((X, Y), {"scale": 1}),
    ((X, Y), {"scale": 2}),
]


@pytest.fixture
def calls(comfyui):
    from comfyui_kiln.runtime.blocks.call import Call

    return lambda: [Call(Block, *call) for call in CALLS]


def test_a_call_can_be_put_together_again(calls):
    for call, given in zip(calls(), CALLS, strict=True):
        assert repr(call.arguments(call.tensors, call.options)) == repr(given)


def test_only_equal_calls_share_a_form(calls):
    forms = [call.form for call in calls()]
    assert len(set(forms)) == len(CALLS)
    assert [call.form for call in calls()] == forms


@pytest.mark.parametrize("other", [Y[:, :1], Y.double(), Y.to("meta"), nn.Parameter(Y), X, None], ids=range(6))
def test_the_last_form_is_not_taken_for_another_call(comfyui, other):
    from comfyui_kiln.contract import Uncompilable
    from comfyui_kiln.runtime.blocks.call import Call

    last = Call(Block, (X, Y), {}).form
    assert Call(Block, (Y, X), {}, last).form is last
    with contextlib.suppress(Uncompilable):
        assert Call(Block, (X, other), {}, last).form is not last


def test_a_few_whole_numbers_on_the_host_follow_the_call_to_its_device(comfyui):
    from comfyui_kiln.contract import Uncompilable
    from comfyui_kiln.runtime.blocks.call import Call

    away, step = X.to("meta"), torch.tensor(3)
    call = Call(Block, (step, away), {})
    assert {tensor.device for tensor in call.tensors_on_device()} == {call.device} == {away.device}
    assert call.tensors[0] is step, "eager must get them as they came"
    for other in (Y, torch.arange(1000)):
        with pytest.raises(Uncompilable, match="another device"):
            Call(Block, (away, other), {})
