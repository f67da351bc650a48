"""What a trace may write to `transformer_options`, and what that leaves to guard."""

import pytest
import torch

from comfyui_kiln.contract import Uncompilable
from comfyui_kiln.contract.values import decode
from comfyui_kiln.worker.options import Reads
from comfyui_kiln.worker.trace import Function

pytestmark = pytest.mark.torch_internals

DESCRIBED = {"block_index": ("int", 9), "patches": {}, "patches_replace": {}}


def guarded(reads):
    return {path[0] for path, _ in reads.guards({"block_index", "gain"})["presence"]}


def test_an_entry_that_is_set_before_it_is_read_needs_no_guard():
    reads = Reads(DESCRIBED, may_write=True)
    options = reads.options()
    options["block_index"] = 0
    assert {name: options[name] for name in options}["block_index"] == options["block_index"] == 0
    assert reads.writes([]) == [("block_index", ("int", 0))]
    assert guarded(reads) == {"gain"}


def test_an_entry_that_is_read_first_keeps_its_guard():
    reads = Reads(DESCRIBED, may_write=True)
    options = reads.options()
    options["gain"] = int("gain" in options)
    assert guarded(reads) == {"gain"}


def test_a_size_that_varies_follows_the_input():
    reads, writes = Reads(DESCRIBED, may_write=True), []

    def block(x):
        reads.options()["shape"] = list(x.shape)
        writes[:] = reads.writes([x])
        return (x + 1,)

    torch.export.export(Function(block), (torch.ones(2, 3),), dynamic_shapes=[({1: torch.export.Dim.AUTO},)])
    assert decode(dict(writes)["shape"], [torch.ones(2, 7)]) == [2, 7]


REFUSED = {
    "a tensor": lambda options: options.__setitem__("gain", torch.ones(1)),
    "its place": lambda options: options.__setitem__("block", (1, 2)),
    "a patch": lambda options: options["patches"].__setitem__("attn1_patch", 1),
    "after a loop": lambda options: (list(options), options.__setitem__("gain", 1)),
    "after a copy": lambda options: (options.copy(), options.__setitem__("gain", 1)),
    "a removal": lambda options: options.pop("block_index"),
}


@pytest.mark.parametrize("write", REFUSED)
def test_what_the_server_could_not_repeat_is_refused(write):
    reads = Reads(DESCRIBED, may_write=True)
    with pytest.raises(Uncompilable, match="writes to transformer_options"):
        REFUSED[write](reads.options())
        reads.writes([])


def test_nothing_is_set_where_an_attention_override_could_look():
    with pytest.raises(Uncompilable, match="writes to transformer_options"):
        Reads(DESCRIBED, may_write=False).options()["block_index"] = 0


@pytest.mark.parametrize("value", [("bool", True), ("dtype", "float16")], ids=str)
@pytest.mark.parametrize("reach", [lambda options: options, lambda options: dict(options.items())])
def test_an_option_that_can_be_tested_with_is_has_its_value_and_a_guard_on_it(value, reach):
    reads = Reads({**DESCRIBED, "gain": value, "unread": value}, may_write=True)
    assert reach(reads.options()).get("gain") is decode(value)
    assert reads.guards({"gain"})["values"] == [(["gain"], value)]
