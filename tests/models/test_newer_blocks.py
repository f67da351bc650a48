"""Blocks in the styles of the newest models, through a real engine, worker and compiler in this process."""

import contextlib
import gc
import importlib
import json
import sys
import threading
import types
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from support.twins import wait_for

NEWER = Path(__file__).parents[1] / "support" / "newer"
X = torch.randn(1, 40, 256, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def blocks(comfyui):
    from comfy.ldm.modules import attention

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "optimized_attention", attention.optimized_attention)
        patch.syspath_prepend(NEWER)
        patch.setenv("PYTHONPATH", str(NEWER))
        yield importlib.import_module("comfy.kiln_tests")
        del sys.modules["comfy.kiln_tests"]


@pytest.fixture(scope="module")
def engine(blocks, tmp_path_factory):
    from comfyui_kiln.runtime.engine import Engine

    engine = Engine(tmp_path_factory.mktemp("engine"))
    with contextlib.closing(engine), engine.queue.holding_worker():
        yield engine


@dataclass
class Ran:
    eager: torch.Tensor
    builds: int
    rows: list

    def assert_whole(self):
        assert [(row.compiled_calls, row.eager_calls) for row in self.rows] == [(2, 0)], self.rows
        return self

    def differs_from(self, other):
        return not torch.allclose(self.eager, other.eager, atol=1e-2)


@pytest.fixture
def run(engine):
    """Runs a block for two steps, the second of which has no comparison, and asserts eager's result in both."""
    from comfyui_kiln.runtime.options import NodeOptions
    from comfyui_kiln.runtime.subjects import MODEL

    def two_steps(block, x=X, *rest, tolerance=1e-4):
        model, before = nn.ModuleList([block]), engine.library.compiles
        with torch.inference_mode():
            expected = block(x.clone(), *rest)
            run = engine.start_run(MODEL, NodeOptions("inductor", "wait"), model)
            for _ in range(2):
                torch.testing.assert_close(
                    run.run_step(model, lambda: block(x.clone(), *rest)), expected, atol=tolerance, rtol=tolerance
                )
        run.finish()
        return Ran(expected, engine.library.compiles - before, engine.journal.runs[-1].rows)

    return two_steps


def seeded(block):
    generator = torch.Generator().manual_seed(1)
    for weight in block.requires_grad_(False).parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5, generator=generator)
    return block


def test_objects_closures_and_numbers_follow_the_size(blocks, run):
    def at(frames, per_frame, text):
        tokens = frames * per_frame
        arguments = blocks.Timestep(X[0, :frames], per_frame), [(0, text, 1), (text, tokens, 2)], blocks.masking(text)
        return run(block, torch.randn(tokens, 256), *arguments).assert_whole()

    block = seeded(blocks.Packed())
    assert [at(*sizes).builds for sizes in ((3, 16, 5), (4, 20, 9), (5, 12, 21))] == [1, 1, 0]


def test_an_object_that_changes_is_handed_to_the_blocks_own_code_and_costs_no_trace(blocks, run, engine):
    whole, part = sorted(run(seeded(blocks.Remembers()), X, blocks.Memo()).rows, key=lambda row: row.compiled_calls)
    assert (whole.eager_calls, part.compiled_calls) == (2, 2)
    assert "Remembers" not in {job.region for job in engine.jobs.all()}


def test_a_layers_own_choice_of_attention_is_followed(blocks, run, engine):
    def halved(*args, **kwargs):
        calls.append(None)
        return blocks.STOCK_ATTENTION(*args, **kwargs) * strength

    block, calls = seeded(blocks.Attention()), []
    previous = run(block).assert_whole()
    block.choice.function = halved
    for strength, builds in ((0.5, 1), (3.0, 0)):  # noqa: B007
        chosen = run(block).assert_whole()
        assert chosen.differs_from(previous) and chosen.builds == builds
        previous = chosen
    block.choice.function = None
    calls.clear()
    assert (run(block).assert_whole().builds, calls) == (0, [])


def test_a_layers_own_choice_of_attention_is_known_before_any_trace(blocks):
    from comfyui_kiln.runtime.blocks.block import Block

    block = blocks.Attention()
    assert not Block(block, X.dtype, X.device).calls_back
    block.choice.function = blocks.STOCK_ATTENTION
    assert Block(block, X.dtype, X.device).calls_back


def test_a_weight_that_the_trace_holds_in_another_form_answers_as_the_real_one(blocks, run):
    import comfy.ops

    if not hasattr(comfy.ops, "linear_input_act"):
        pytest.skip("This ComfyUI never looks at a weight's type.")

    def layer(name, *, is_exact=True, patches=()):
        made = comfy.ops.mixed_precision_ops(compute_dtype=X.dtype, full_precision_mm=is_exact).Linear(256, 256, False)
        weight = {"weight": X[0].repeat(7, 1)[:256] / 16}
        if name:
            values = (weight["weight"] * 320).round().to(torch.int8 if "int8" in name else getattr(torch, name))
            notes = torch.tensor(list(json.dumps({"format": name}).encode()), dtype=torch.uint8)
            weight = {"weight": values, "weight_scale": torch.tensor(1 / 320), "comfy_quant": notes}
        made.load_state_dict(weight)
        made.weight_function = list(patches)
        return made

    layers = [
        layer(None, is_exact=False),
        layer(None),
        layer("float8_e4m3fn", patches=[torch.neg]),
        layer("float8_e4m3fn"),
        layer("int8_tensorwise", is_exact=False),
    ]
    runs = [run(blocks.ChoosesByItsWeight(each), tolerance=0.05).assert_whole() for each in layers]
    assert all(map(Ran.differs_from, runs, runs[1:]))


def test_an_argument_that_kiln_has_never_seen_costs_one_call_and_not_the_block(blocks, run):
    plain = run(seeded(blocks.Attention()))
    assert run(seeded(blocks.Attention(gain=2.0))).assert_whole().differs_from(plain)


def test_only_what_the_trace_read_counts(blocks, run, monkeypatch):
    block = seeded(blocks.Switched())
    plain = run(block, X, {"negate": False}).assert_whole()
    block.unread, block.nag_scale, block.layer.nag_context = 2, 11.0, torch.ones(3)
    assert run(block, X, {"negate": False}).assert_whole().builds == 0

    assert run(block, X, {"negate": True}).assert_whole().differs_from(plain)
    with monkeypatch.context() as patch:
        patch.setattr(blocks.Switched, "is_doubled", True)
        assert run(block, X, {"negate": False}).assert_whole().differs_from(plain)
    block.shift = 1
    shifted = run(block, X, {"negate": False}).assert_whole()
    assert shifted.differs_from(plain)
    assert "its attribute" in shifted.rows[0].rebuilt


def test_patched_layers_in_several_precisions_are_compiled(blocks, run):
    block, seen = seeded(blocks.SeveralPrecisions()), []
    plain = run(block).assert_whole()
    for layer in (block.layer, block.island, block.gain):
        layer.weight_function = [lambda weight, layer=layer: seen.append((layer, weight.dtype)) or weight * 2]
    patched = run(block).assert_whole()
    assert patched.differs_from(plain) and patched.builds <= 1
    assert set(seen) == {(block.layer, torch.float32), (block.island, torch.float64)}


def test_a_time_embedding_keeps_its_rounding(blocks, run):
    run(seeded(blocks.RoundsItsFrequencies()), X, torch.tensor([0.7], dtype=torch.bfloat16)).assert_whole()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
def test_the_code_of_an_artifact_that_was_let_go_is_unmapped(blocks, run, engine):
    def mapped():
        gc.collect()
        return sum("/a/fused" in line for line in Path("/proc/self/maps").read_text().splitlines())

    run(seeded(blocks.Switched()), X, {"negate": True}).assert_whole()
    before = mapped()
    engine.library.close()
    assert mapped() < before


def test_a_kitchen_kernel_without_a_twin_is_called_as_it_is(blocks, run, monkeypatch):
    if not hasattr(kitchen := sys.modules.get("comfy_kitchen"), "quantize_int8_rowwise"):
        pytest.skip("This ComfyUI has no comfy_kitchen.")
    lookups, find = [], kitchen.registry.get_implementation
    monkeypatch.setattr(kitchen.registry, "get_implementation", lambda *a, **k: lookups.append(a) or find(*a, **k))
    run(seeded(blocks.Kitchen())).assert_whole()
    assert len(lookups) == 4, "eager, the comparison, and the artifact in each step"


def test_only_a_property_of_the_block_is_stored_as_declined(blocks, run, engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "only_the_server_has_it", types.ModuleType("only_the_server_has_it"))
    reasons = {}
    for cls in (blocks.ReadsValues, blocks.Imports):
        whole, part = sorted(run(seeded(cls())).rows, key=lambda row: row.compiled_calls)
        assert (whole.eager_calls, part.compiled_calls) == (2, 2)
        reasons[cls.__name__] = whole.reason
    assert "depends on the values" in reasons["ReadsValues"] and "ModuleNotFoundError" in reasons["Imports"]
    assert {key.parts["region"] for key in engine.cache.all_keys()} & reasons.keys() == {"ReadsValues"}
    assert engine.retry.forget_all() == 1


@pytest.fixture
def record(monkeypatch):
    """Stands in for the allocation record of ComfyUI 0.38 on a card, whose pause is one flag."""

    class MallocGraph:
        is_paused = False

        def pause(self, sync=False):
            self.is_paused = True

        def resume(self, sync=False):
            self.is_paused = False

    @contextlib.contextmanager
    def paused():
        graph.pause()
        yield
        graph.resume()

    graph = MallocGraph()
    graph.paused = paused
    monkeypatch.setitem(sys.modules, "comfy_aimdo.malloc_graph", types.SimpleNamespace(MallocGraph=MallocGraph))
    monkeypatch.setitem(sys.modules, "comfy.model_prefetch", types.SimpleNamespace(pause_malloc_graph=paused))
    return graph


def test_loading_and_comparing_stay_out_of_the_allocation_record(blocks, run, engine, record, monkeypatch):
    from comfyui_kiln.runtime.artifacts.artifact import Artifact

    states, load, block = [], Artifact.load, seeded(blocks.Switched())
    monkeypatch.setattr(Artifact, "load", lambda *args: states.append(record.is_paused) or load(*args))
    block.layer.weight_function = [lambda weight: states.append(record.is_paused) or weight]
    engine.library.close()
    run(block, X, {}).assert_whole()
    assert states[0] is False, "the test's own eager call"
    assert len(states) > 4 and all(states[1:])
    assert not record.is_paused


def test_kilns_pause_and_those_of_others_do_not_end_each_other(comfyui, record):
    from comfyui_kiln.runtime import host

    host.follow_allocation_record()
    for outer, inner in [
        (record.paused, host.outside_allocation_record),
        (host.outside_allocation_record, record.paused),
    ]:
        with outer():
            with inner():
                pass
            assert record.is_paused
        assert not record.is_paused


def test_a_closed_engine_leaves_no_thread_process_or_scratch(blocks, tmp_path, monkeypatch):
    from comfyui_kiln.runtime.engine import Engine
    from comfyui_kiln.runtime.options import NodeOptions
    from comfyui_kiln.runtime.subjects import MODEL

    monkeypatch.setenv("KILN_TEMP_DIR", str(tmp_path / "temp"))
    threads, engine, model = set(threading.enumerate()), Engine(tmp_path), nn.ModuleList([seeded(blocks.Switched())])
    with torch.inference_mode():
        engine.start_run(MODEL, NodeOptions("inductor"), model).run_step(model, lambda: model[0](X, {}))
    pid = wait_for(lambda: engine.jobs.all()[0].pid)
    engine.close()
    assert [job.state for job in engine.jobs.all()] == ["cancelled"]
    assert not psutil.pid_exists(pid)
    assert list(engine.temp.iterdir()) == list((tmp_path / "runs").iterdir()) == []
    wait_for(lambda: set(threading.enumerate()) <= threads, timeout=30)
