"""A block whose 16-bit values overflow, in each of the ways in which a model can notice."""

import torch
from torch.nn import functional


def _bounded(value):
    most = torch.finfo(value.dtype).max
    return torch.nan_to_num(value, nan=0.0, posinf=most, neginf=-most)


def _through_a_view(x, y):
    x = x.clone()
    x[..., :8] += y[..., :8]
    x[..., :4] *= 0.5
    return _bounded(x)


def _clamped(x, y):
    most = torch.finfo(x.dtype).max
    return ((x + y) * 0.5).clamp(-most, most)


def _under_autocast(x, y):
    total = x + y
    with torch.autocast(x.device.type, enabled=False):
        return _bounded(total * 0.5)


CASES = {
    "nan_to_num": lambda x, y: _bounded(x + y),
    "nan_to_num_": lambda x, y: (x + y).nan_to_num_(0.0, 7.0, -7.0),
    "through a view": _through_a_view,
    "an earlier op": lambda x, y: _bounded((x + y) * 0.5),
    "widened": lambda x, y: (x + y).float().nan_to_num(0.0, 1.0, -1.0),
    "narrowed": lambda x, y: _bounded((x.float() + y.float()).to(x.dtype)),
    "a sum": lambda x, y: _bounded(torch.stack([x, y]).sum(0)),
    "a bias": lambda x, y: _bounded(functional.linear(x, y.new_ones(16).diag(), y[0, 0])),
    "isinf": lambda x, y: (x + y).isinf(),
    "isfinite": lambda x, y: (x + y).isfinite(),
    "isnan": lambda x, y: ((x + y) * (y - y.abs())).isnan(),
    "a comparison": lambda x, y: x + y == torch.inf,
    "under autocast": _under_autocast,
    "clamp": _clamped,
}


def inputs(dtype):
    """Their sums lie far beyond the largest number, just beyond it, just short of it, and well within.

    Each case has its own rows, since a compiler would store, and so round, a sum that several of them share.
    """
    kind = torch.finfo(dtype)
    gap = kind.max * kind.eps / (2 - kind.eps)
    values = [kind.max * 0.9, kind.max, kind.max, 3.0], [kind.max * 0.2, gap / 2, gap / 4, 0.5]
    signs = torch.tensor([[1.0], [-1.0]])
    return [(torch.tensor(row).repeat(len(CASES), 1, 2, 4) * signs).to(dtype) for row in values]


def observers(x, y):
    return [case(x[index], y[index]).to(x.dtype) for index, case in enumerate(CASES.values())]


def assert_same(results, tensors):
    compared = zip(CASES, results, observers(*tensors), strict=True)
    wrong = [name for name, result, expected in compared if not torch.equal(result, expected)]
    assert not wrong, wrong
