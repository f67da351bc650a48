"""The attention stand-in against ComfyUI's own functions."""

import inspect
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

from comfyui_kiln.worker.attention import AttentionStandIn

pytestmark = pytest.mark.torch_internals

SMALL = st.integers(1, 3)


@st.composite
def calls(draw, knows_newer):
    batch, groups, per_group, width, queries, keys = (draw(SMALL) for _ in range(6))
    keywords = {name: draw(st.booleans()) for name in ("skip_reshape", "skip_output_reshape")}
    if knows_newer:
        keywords |= draw(st.fixed_dictionaries({}, optional={"enable_gqa": st.booleans(), "scale": st.just(0.3)}))
    keywords |= draw(
        st.fixed_dictionaries({}, optional={"never_seen": st.just(2), "attn_precision": st.just(torch.float32)})
    )
    heads = groups * per_group
    key_heads = groups if keywords.get("enable_gqa") else heads
    key_batch = draw(st.sampled_from([batch, 1]))
    if keywords["skip_reshape"]:
        value_width = draw(st.sampled_from([width, width + 1]))
        sizes = [(batch, heads, queries, width), *((key_batch, key_heads, keys, each) for each in (width, value_width))]
    else:
        # HyperTile's keys come in fewer and longer rows than its queries, and some blocks leave their heads split.
        last = draw(st.sampled_from([(key_heads * width,), (key_heads, width)]))
        sizes = [(batch, queries, heads * width), *[(key_batch, keys * batch // key_batch, *last)] * 2]
    leading = draw(st.sampled_from([None, (), (1,), (batch,), (batch, 1), (1, heads), (batch, heads)]))
    generator = torch.Generator().manual_seed(0)
    if leading is not None:
        keywords["mask"] = torch.randn(*leading, draw(st.sampled_from([1, queries])), keys, generator=generator)
    return [*(torch.randn(size, generator=generator) for size in sizes), heads], keywords


@pytest.mark.parametrize("is_opaque", [False, True], ids=["own op", "opaque"])
@pytest.mark.parametrize("kernel", ["attention_pytorch", "attention_sub_quad"])
def test_it_accepts_what_comfyui_accepts_and_gives_the_same(comfyui, monkeypatch, kernel, is_opaque):
    from comfy.ldm.modules import attention

    chosen, ops = getattr(attention, kernel), set()
    monkeypatch.setattr(attention, "optimized_attention", chosen)
    stand_in = AttentionStandIn(chosen, is_opaque=is_opaque, paths={})

    class Ops(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            ops.add(str(func))
            return func(*args, **(kwargs or {}))

    @seed(12)
    @settings(max_examples=300, deadline=None, database=None)
    @given(calls(knows_newer="enable_gqa" in inspect.getsource(chosen)))
    def check(call):
        args, keywords = call
        try:
            expected = chosen(*args, **keywords)
        except (RuntimeError, ValueError):
            assume(False)
        torch.testing.assert_close(stand_in(*args, **keywords), expected)
        with mock.patch.object(torch.compiler, "is_exporting", return_value=True), Ops():
            torch.testing.assert_close(stand_in(*args, **keywords), expected)

    check()
    assert "kiln.opaque_attention.default" in ops
    assert ("kiln.attention.default" in ops) != is_opaque
