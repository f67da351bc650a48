import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from comfyui_kiln.runtime.dispatch.flops import FlopCounter

ones = torch.ones
CALLS = {
    "linear": lambda: functional.linear(ones(2, 3, 5), ones(7, 5), ones(7)),
    "matmul": lambda: ones(2, 3, 5) @ ones(5, 7),
    "baddbmm": lambda: torch.baddbmm(ones(1), ones(2, 3, 5), ones(2, 5, 7), beta=0),
    "grouped convolution": lambda: functional.conv2d(ones(2, 4, 9, 9), ones(6, 2, 3, 3), groups=2, stride=2),
    "transposed convolution": lambda: functional.conv_transpose1d(ones(2, 4, 9), ones(4, 6, 3), stride=2),
    "einsum": lambda: torch.einsum("b i d, b j d -> b i j", ones(2, 3, 5), ones(2, 7, 5)),
    "einsum with dots": lambda: torch.einsum("...id,...jd->...ij", ones(4, 2, 3, 5), ones(4, 2, 7, 5)),
    "attention": lambda: functional.scaled_dot_product_attention(ones(2, 3, 5), ones(2, 7, 5), ones(2, 7, 4)),
}


@pytest.mark.parametrize("call", CALLS)
def test_it_counts_what_torchs_own_counter_does(call):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as theirs:
        CALLS[call]()
    with FlopCounter() as counter:
        CALLS[call]()
    assert counter.total == theirs.get_total_flops() > 0


@pytest.mark.torch_internals
@pytest.mark.parametrize("call", CALLS)
def test_it_counts_the_same_in_inference_mode_where_ops_come_whole(call):
    totals = []
    for is_inference in (False, True):
        with torch.inference_mode(is_inference), FlopCounter() as counter:
            CALLS[call]()
        totals.append(counter.total)
    assert totals[0] == totals[1] > 0


@pytest.mark.torch_internals
def test_a_wrapper_around_one_of_torchs_functions_runs_once(monkeypatch):
    silu, expected = functional.silu, 2 * functional.silu(ones(3))
    monkeypatch.setattr(functional, "silu", lambda *args, **kwargs: 2 * silu(*args, **kwargs))
    with FlopCounter():
        assert torch.equal(functional.silu(ones(3)), expected)
