"""Whatever a pack does to a model, between runs or between steps, each step gives eager's result."""

import contextlib
import copy
import importlib
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings, strategies
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from comfyui_kiln.runtime.subjects import MODEL

from .changes import CHANGES

NEWER = Path(__file__).parents[1] / "support" / "newer"
STEPS_UNTIL_REPLAY = 4


@pytest.fixture(scope="module")
def source(comfyui):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(NEWER)
        patch.setenv("PYTHONPATH", str(NEWER))
        yield importlib.import_module("comfy.kiln_tiny")
        del sys.modules["comfy.kiln_tiny"]


@pytest.fixture(scope="module")
def engine(source, tmp_path_factory):
    from comfyui_kiln.runtime.engine import Engine

    engine = Engine(tmp_path_factory.mktemp("engine"))
    with contextlib.closing(engine), engine.queue.holding_worker():
        yield engine


class Sampler:
    """One Kiln node, through which any number of runs and networks pass. Each step is compared with eager."""

    def __init__(self, engine, source):
        from comfyui_kiln.runtime.attach.attachment import Attachment
        from comfyui_kiln.runtime.options import NodeOptions

        self._engine, self._run = engine, None
        self._attachment = Attachment(NodeOptions("inductor", "wait"))
        self._random = torch.Generator().manual_seed(0)
        self.network, self.counts = source.Network().requires_grad_(False), Counter()
        for weight in self.network.parameters():
            weight.normal_(std=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5, generator=self._random)

    def eager(self):
        return self.network(torch.ones(1, 8, 256).cumsum(2).sin(), torch.tensor([0.3]), transformer_options={})

    def steps(self, count):
        """Gives how many of them were replayed."""
        attachment, network, before = self._attachment, self.network, self.counts["replayed"]
        self._run = self._run or self._engine.start_run(
            MODEL, attachment.node, network, kept_blocks=attachment.blocks, last_model=attachment.last_model
        )
        for _ in range(count):
            x, time = torch.randn(1, 8, 256, generator=self._random), torch.rand(1, generator=self._random)

            def step(x=x, time=time):
                return network(x, time, transformer_options={})

            calls = self._engine.journal.calls["compiled"]
            with torch.inference_mode():
                torch.testing.assert_close(self._run.run_step(network, step, "sizes"), step(), atol=2e-3, rtol=2e-3)
            is_compiled = self._engine.journal.calls["compiled"] > calls
            self.counts.update(
                steps=1, compiled=is_compiled, replayed=is_compiled and self._run.dispatch.step.is_replayed
            )
        return self.counts["replayed"] - before

    def end_run(self):
        if self._run is not None:
            self._run.finish()
            self._run = None
            self.counts["runs"] += 1


@pytest.fixture(autouse=True)
def _no_error_in_kiln(caplog):
    """Kiln would stand aside, and then give eager's result for the wrong reason."""
    yield
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.mark.torch_internals
@pytest.mark.parametrize("is_within_run", [False, True], ids=["between runs", "between steps"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_and_its_undoing_are_followed(engine, source, name, is_within_run):
    sampler = Sampler(engine, source)
    plain, pause = sampler.eager(), (lambda: None) if is_within_run else sampler.end_run
    assert sampler.steps(STEPS_UNTIL_REPLAY) > 0
    pause()
    with contextlib.ExitStack() as undo:
        CHANGES[name](undo, sampler.network, source)
        assert not torch.allclose(sampler.eager(), plain, atol=0.02)
        sampler.steps(STEPS_UNTIL_REPLAY)
        pause()
    torch.testing.assert_close(sampler.eager(), plain, atol=1e-4, rtol=1e-4)
    sampler.steps(2)
    sampler.end_run()
    assert sampler.steps(STEPS_UNTIL_REPLAY) > 0
    sampler.end_run()


def test_a_later_run_replays_from_its_second_step_and_only_its_own_network(engine, source):
    sampler = Sampler(engine, source)
    sampler.steps(STEPS_UNTIL_REPLAY)
    sampler.end_run()
    assert sampler.steps(3) == 2
    sampler.end_run()
    plain, sampler.network = sampler.eager(), copy.deepcopy(sampler.network)
    sampler.network.blocks[1].mixer.up.weight.mul_(2)
    assert not torch.allclose(sampler.eager(), plain, atol=0.02)
    assert sampler.steps(STEPS_UNTIL_REPLAY) > 0
    sampler.end_run()


@pytest.mark.parametrize("examples", [25, pytest.param(1000, marks=pytest.mark.slow)])
def test_any_sequence_of_changes_is_followed(engine, source, examples):
    counts = Counter()

    class Packs(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.sampler, self.undos = Sampler(engine, source), []

        @precondition(lambda self: len(self.undos) < 3)
        @rule(name=strategies.sampled_from(list(CHANGES)), steps=strategies.integers(0, 4))
        def change(self, name, steps):
            self.undos.append(contextlib.ExitStack())
            CHANGES[name](self.undos[-1], self.sampler.network, source)
            counts["changes"] += 1
            self.sampler.steps(steps)

        @precondition(lambda self: self.undos)
        @rule(steps=strategies.integers(0, 4))
        def undo(self, steps):
            self.undos.pop().close()
            self.sampler.steps(steps)

        @rule(steps=strategies.integers(3, 6), undoes=strategies.booleans())
        def next_run(self, steps, undoes):
            self.sampler.end_run()
            if undoes:
                self.undo_all()
            self.sampler.steps(steps)

        @precondition(lambda self: not self.undos)
        @rule()
        def next_run_on_a_copy(self):
            self.sampler.end_run()
            self.sampler.network = copy.deepcopy(self.sampler.network)
            self.sampler.network.blocks[0].mixer.down.bias.add_(0.5)
            self.sampler.steps(STEPS_UNTIL_REPLAY)

        def undo_all(self):
            while self.undos:
                self.undos.pop().close()

        def teardown(self):
            self.undo_all()
            self.sampler.end_run()
            counts.update(self.sampler.counts)

    rules = settings(max_examples=examples, stateful_step_count=12, derandomize=True, database=None, deadline=None)
    run_state_machine_as_test(Packs, settings=settings(rules, suppress_health_check=list(HealthCheck)))
    print(dict(counts))
    assert counts["compiled"] > 0.8 * counts["steps"] and counts["replayed"] > 0.15 * counts["steps"]
