"""Precision changes when it is asked for, and only then."""

import pytest

from harness import lora, relative_error
from support.twins import render_twins

EXACT = 1e-4


@pytest.mark.parametrize(("precision", "largest_error"), [("bf16", 0.05), ("fp16", 0.01), ("int8", 0.1)])
@pytest.mark.slow
def test_a_lower_precision_is_used_and_follows_a_lora(server, kiln, precision, largest_error):
    settings = {"kiln": kiln, "steps": 1, "options": {"precision": precision}}
    plain, patched = render_twins(server, **settings), render_twins(server, before=[lora("sd15", 2.0)], **settings)
    assert relative_error(patched.eager_latent, plain.eager_latent) > 2 * largest_error
    for twins in (plain, patched):
        assert EXACT < twins.error < largest_error
        assert (twins.eager, twins.failures) == (0, [])
    assert patched.compiles == 0
    assert render_twins(server, kiln=kiln, steps=1).assert_right_and_compiled().error < EXACT
