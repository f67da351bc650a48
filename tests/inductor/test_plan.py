"""Launch plans on the CPU. The wrappers in this file are written by hand, to hold what Inductor rarely generates."""

import itertools
import random

import pytest
import torch

from comfyui_kiln.backends.inductor.plan import planned
from comfyui_kiln.backends.inductor.plan.arena import GPU_SPARE, Need, peak_bytes, place
from comfyui_kiln.backends.inductor.wrapper_load import wrapper_globals

pytestmark = pytest.mark.torch_internals

MB = 1 << 20


class Wrapper:
    """`body` goes from `x`, a square matrix of side `n`, to `result`. `square(tensor)` is a new buffer."""

    def __init__(self, body, **names):
        source = f"""
def square(tensor):
    n = tensor.size()[0]
    product = empty_strided_cpu((n, n), (n, 1), torch.float32)
    extern_kernels.mm(tensor, tensor, out=product)
    return product

def call(args):
    x, = args
    n = x.size()[0]
    assert_size_stride(x, (n, n), (n, 1))
    {body}
    return (result,)
"""
        self.allocated = []
        self.names = {**wrapper_globals(), "empty_strided_cpu": self._allocate, **names}
        exec(source, self.names)
        self._run = planned.planned(self.names["call"], [0], on_gpu=False)

    def _allocate(self, size, stride, dtype):
        self.allocated.append(dtype)
        return torch.empty_strided(size, stride, dtype=dtype)

    def __call__(self, x):
        self.allocated.clear()
        return self._run([x])[0]

    @property
    def used_an_arena(self):
        return torch.uint8 in self.allocated


def matrix(side=128):
    """Large enough that its buffers come from `empty_strided_cpu`."""
    return torch.randn(side, side) / side**0.5


def test_each_size_gets_one_arena_and_a_result_of_its_own(monkeypatch):
    monkeypatch.setattr(planned, "_MOST_PLANS", 2)
    wrapper = Wrapper("result = square(square(square(square(x))))")
    for x in map(matrix, (128, 130, 131, 128, 128)):
        result = wrapper(x)
        torch.testing.assert_close(result, x.matrix_power(16))
        assert sorted(wrapper.allocated, key=str) == [torch.float32, torch.uint8]
        assert result.untyped_storage().nbytes() == result.nbytes


def test_python_may_keep_or_return_what_it_is_given():
    kept = []

    def override(tensor):
        kept.append(tensor)
        return tensor.T

    body = "y = override(square(square(x))); result = square(square(square(x))); aten.add_.Tensor(result, y)"
    wrapper, x = Wrapper(body, override=override), matrix()
    torch.testing.assert_close(wrapper(x), x.matrix_power(8) + x.matrix_power(4).T)
    assert wrapper.used_an_arena
    wrapper(matrix())
    torch.testing.assert_close(kept[0], x.matrix_power(4))
    assert kept[0].untyped_storage().nbytes() == x.nbytes


def test_results_of_ops_are_taken_apart_viewed_and_checked_at_each_call():
    dtypes = iter([torch.float32, torch.float16])
    body = """
    pair = halves(x); second = pair[1]
    assert_tensor_metadata(second, (n, n), (n, 1), torch.float32, "halves")
    result = square(square(reinterpret_tensor(second, (n - 1, n - 1), (n, 1), n + 1)))"""
    wrapper, x = Wrapper(body, halves=lambda x: (x / 2, (x / 2).to(next(dtypes)))), matrix(130)
    torch.testing.assert_close(wrapper(x), (x / 2)[1:, 1:].matrix_power(4))
    assert wrapper.used_an_arena
    with pytest.raises(TypeError, match="halves returned"):
        wrapper(x)


@pytest.mark.parametrize(
    "condition",
    [
        "x.sum().item() > 0",
        "torch.sum(x) > 0",
        "torch.equal(x, torch.abs(x))",
        "torch.equal(x, torch.abs(x)) == True",
        "isinstance(x, torch.Tensor) and x[0, 0] > 0",
        "all(torch.sign(x[0]) + 1)",
    ],
)
def test_a_wrapper_that_looks_at_values_runs_as_it_is(condition):
    wrapper, x = Wrapper(f"result = square(square(x)) if {condition} else square(x)"), matrix().abs() / 10
    for tensor, power in ((x, 4), (-x, 2), (x, 4)):
        torch.testing.assert_close(wrapper(tensor), x.matrix_power(power))
        assert not wrapper.used_an_arena


def test_an_input_of_another_layout_is_refused_before_and_after_planning():
    wrapper = Wrapper("result = square(square(x))")
    for _ in range(2):
        with pytest.raises(AssertionError, match="stride"):
            wrapper(matrix().T)
        wrapper(matrix())
        assert wrapper.used_an_arena


def test_buffers_that_live_together_never_overlap_and_the_peak_is_bounded():
    draw = random.Random(0)

    def need(largest):
        first = draw.randrange(30)
        return Need(first, first + draw.choice([0, 1, 2, 12]), draw.choice([0, 100, draw.randrange(largest)]))

    guests = 0
    for largest in (MB, 50 * MB, 2000 * MB) * 10:
        movable = dict(enumerate(need(largest) for _ in range(25)))
        hosts = {name: need(largest)._replace(last=50, nbytes=largest) for name in "ab"}
        others = [need(largest) for _ in range(3)]
        placed = place(movable, hosts, others, GPU_SPARE)
        for (one, (home, at)), (other, (other_home, other_at)) in itertools.combinations(placed.places.items(), 2):
            if movable[one].first <= movable[other].last and movable[other].first <= movable[one].last:
                is_apart = at + movable[one].nbytes <= other_at or other_at + movable[other].nbytes <= at
                assert home != other_home or is_apart
        for key, (home, at) in placed.places.items():
            room, (first, last, nbytes) = placed.hosts[home] if home else placed.arena, movable[key]
            assert room.first <= first <= last <= room.last
            assert at % 256 == 0
            assert at + nbytes <= room.nbytes
            assert home is None or last < hosts[home].first
            guests += home is not None
        left_out = [movable[key] for key in movable.keys() - placed.places.keys()]
        least = peak_bytes([*movable.values(), *hosts.values(), *others])
        peak = peak_bytes([placed.arena, *placed.hosts.values(), *left_out, *others])
        assert peak <= max(least + 32 * MB, 1.05 * least)
        assert largest > MB or not left_out
    assert guests


def test_a_chain_of_buffers_needs_room_for_two():
    chain = {step: Need(step, step + 1, MB) for step in range(10)}
    assert place(chain, {}, [], GPU_SPARE).arena == Need(0, 10, 2 * MB)


def test_a_large_result_holds_earlier_buffers_of_any_type():
    """Three buffers live at first, and the result begins when only one is left."""
    body = """
    one, two, three = (empty_strided_cpu((n, 2 * n), (2 * n, 1), torch.float16) for _ in (1, 2, 3))
    one.zero_(); two.zero_(); three.zero_()
    reinterpret_tensor(one, (n, n), (2 * n, 1), n).copy_(x)
    two.copy_(one); three.copy_(two); three.copy_(one)
    result = empty_strided_cpu((n, n), (n, 1), torch.float32)
    result.copy_(reinterpret_tensor(three, (n, n), (2 * n, 1), n))"""
    wrapper, x = Wrapper(body), matrix(768)
    assert torch.equal(wrapper(x), x.half().float())
    assert sorted(wrapper.allocated, key=str) == [torch.float32, torch.uint8]
