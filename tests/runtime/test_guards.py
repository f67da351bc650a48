"""The checks that each call makes on options and code."""

import sys
import types

import pytest

from comfyui_kiln.runtime.blocks.bindings import Bindings

NO_REPLACEMENT = {"presence": [(["patches_replace", "attn2"], "absent")], "values": [], "keys": [], "code": []}


@pytest.mark.parametrize(
    ("place", "reaches_block", "reaches_stage"),
    [(("middle", 0, 0), False, True), (("middle", 0, 9), True, True), (("input", 4, 0), False, False)],
)
def test_a_region_that_numbers_its_blocks_ignores_the_last_ones_index(comfyui, place, reaches_block, reaches_stage):
    from comfyui_kiln.runtime.artifacts.guards import Guards

    options = {"block": ("middle", 0), "block_index": 9, "patches_replace": {"attn2": {place: print}}}
    assert (Guards(NO_REPLACEMENT).miss(options) is not None) == reaches_block
    assert (Guards(NO_REPLACEMENT, numbers_blocks=True).miss(options) is not None) == reaches_stage


CHANGES = {
    "function": lambda module: setattr(module.F, "gelu", abs),
    "inner module": lambda module: setattr(module, "F", types.SimpleNamespace(gelu=abs)),
    "inherited method": lambda module: setattr(module.Layer.__base__, "forward", abs),
    "own method": lambda module: setattr(module.Layer, "forward", abs),
    "lost name": lambda module: delattr(module, "Layer"),
    "whole module": lambda module: sys.modules.__setitem__("watched", types.ModuleType("watched")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_anywhere_on_a_path_is_noticed(monkeypatch, change):
    module = types.ModuleType("watched")
    module.F, module.Layer = types.ModuleType("F"), type("Layer", (type("Base", (), {"forward": print}),), {})
    module.F.gelu = print
    monkeypatch.setitem(sys.modules, "watched", module)
    bindings = Bindings([("watched", "F.gelu"), ("watched", "Layer.forward")])
    module.unrelated = 1
    assert bindings.hold()
    CHANGES[change](module)
    assert not bindings.hold()
