"""A GPU artifact under torch's own static launcher, whose calling convention `tests/card` only pretends."""

import pytest
import torch

from mock_card import ALLOCATORS
from support.pack import import_pack

pytestmark = pytest.mark.torch_internals


def three_kinds_of_kernel(x, y):
    return [(x + y).sin(), x.cumsum(1), x.amax(0)]


def build_and_run(card, folder):
    import_pack()
    from inductor.programs import BACKEND, build, error, export

    samples = [torch.randn(300, 70, device="cuda"), torch.randn(70, device="cuda")]
    handle = build(export(three_kinds_of_kernel, samples, [(0,), ()]), samples, "wrapper", folder, (), "sm_89")
    program = BACKEND.load(folder, handle, samples[0].device)
    errors, launches = [], []
    # The last call at each size follows a launch plan.
    for rows in (300, 300, 123, 123):
        inputs = [torch.randn(rows, 70), torch.randn(70)]
        before = card.counts()
        with torch.inference_mode():
            results = program([tensor.cuda() for tensor in inputs])
        launches.append((card.counts() - before).triton_launches)
        errors += map(error, (result.cpu() for result in results), three_kinds_of_kernel(*inputs))
    return errors, launches, len(handle["binaries"])


def test_torchs_own_launcher_hands_the_driver_what_each_cubin_declares(mock_card, tmp_path):
    card = mock_card()
    errors, launches, cubins = card.call(build_and_run, card, tmp_path, env=ALLOCATORS["cudaMallocAsync"])
    assert all(error < 1e-5 for error in errors), errors
    assert cubins >= 2
    assert launches == [cubins] * 4
