"""A GPU build in two halves, with the real planner, queue, runner, cache and keys. The workers are fakes."""

import types

import pytest
import torch
from torch import nn

from comfyui_kiln.backends.described_card import answering_for
from comfyui_kiln.backends.inductor.backend import InductorBackend
from comfyui_kiln.contract.card import describe_card, typical_card
from comfyui_kiln.runtime.blocks.block import Block
from comfyui_kiln.runtime.blocks.call import Call
from comfyui_kiln.runtime.builds import runner
from comfyui_kiln.runtime.builds.worker_process import Answer, device_variables
from comfyui_kiln.runtime.options import NodeOptions
from comfyui_kiln.runtime.planning.plan import Compiled, Eager
from comfyui_kiln.runtime.planning.planner import Planner
from runtime.fakes import TRIAL
from runtime.test_planner import GUARDS, WAIT, Bench

pytestmark = pytest.mark.skipif(
    torch.version.cuda is None or torch.__version__ < "2.9", reason="this torch builds on the card only"
)
CUDA = torch.device("cuda", 0)


class CardBench(Bench):
    def __init__(self, folder):
        super().__init__(folder)
        self.device, self.workers, self.code = CUDA, [], []
        """`fails` is by the kind of task here. `code` has the guards of a trace without the card."""

    def start_worker(self, setup, *_, low_priority, **__):
        worker = types.SimpleNamespace(alive=True, pid=1, idle_bytes=0, setup=setup, low_priority=low_priority)
        worker.run = lambda task, *_, **__: self.answer(task, setup)
        worker.close = lambda: setattr(worker, "alive", False)
        self.workers.append(worker)
        return worker

    def answer(self, task, setup):
        kind = "trial" if "trial" in task else "timing" if "handle" in task else "fake" if "card" in task else "card"
        assert ("card" in setup) == (kind == "fake") and not setup["arguments"]["cpu"]
        assert task["request"]["device"] == "cuda:0"
        self.tasks.append(kind)
        (folder := self.folder / "job" / "artifact").mkdir(parents=True, exist_ok=True)
        if kind in self.fails:
            return Answer(folder.parent, "compile", kind=self.fails[kind], cause=f"{kind} went wrong")
        built = {"guards": GUARDS, "recipe": task.get("recipe"), "handle": {}, "eager_s": 2, "compiled_s": 1}
        if kind == "fake":
            built |= {"trial": TRIAL, "guards": {**GUARDS, "code": self.code}}
        return Answer(folder.parent, "compile", built)

    def planner(self, cls=nn.SiLU, size=4, **widgets):
        planner = Planner(NodeOptions(**{"backend": "inductor", **widgets}), self.settings, self._records, self.queue)
        call = Call(cls, (torch.ones(1, size, 8),), {})
        block, call.device = Block(cls(), call.dtype, call.device), self.device
        return planner.for_call(cls, "1 of 1", block, call)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = CardBench(tmp_path)
    monkeypatch.setattr(runner, "WorkerProcess", bench.start_worker)
    monkeypatch.setattr(InductorBackend, "probe", lambda self, device, recipe: [])
    monkeypatch.setattr(InductorBackend, "load", lambda *_: bench.tasks.append("load") or print)
    monkeypatch.setattr("comfyui_kiln.backends.LIKELIEST_FIRST", ("inductor",))
    with answering_for(typical_card("sm_89"), 0):
        yield bench
    describe_card.cache_clear()
    bench.library.close()


def test_the_server_loads_an_artifact_only_after_its_trial(bench):
    bench.plan()
    bench.work(until=lambda: bench.tasks)
    assert bench.plan() == Eager("it is built, and waits for its trial on the card")
    bench.work()
    assert isinstance(bench.plan(), Compiled)
    assert bench.tasks == ["fake", "trial", "load"]


def test_a_sampler_that_waits_starts_each_kind_of_worker_once(bench):
    assert all(isinstance(bench.plan(cls, backend="auto", **WAIT), Compiled) for cls in (nn.SiLU, nn.GELU))
    assert bench.tasks == ["fake", "trial", "load"] * 2
    assert len(bench.workers) == 2


def test_a_build_in_the_background_leaves_no_worker_on_the_card(bench):
    bench.plan(**WAIT)
    bench.plan(nn.GELU)
    bench.work(until=lambda: bench.tasks[-1] == "fake")
    assert ["card" in worker.setup for worker in bench.workers if worker.alive] == [True]


@pytest.mark.parametrize("kind", ["compiler", "crash", "unavailable"])
def test_what_cannot_be_built_without_the_card_is_built_on_it(bench, kind):
    bench.fails["fake"] = kind
    assert isinstance(bench.plan(**WAIT), Compiled)
    assert bench.tasks == ["fake", "card", "load"]


def test_a_timeout_is_not_repeated_on_the_card(bench):
    bench.settings.recipe, bench.fails["fake"] = {"inductor": "wrapper"}, "timeout"
    assert bench.plan(**WAIT).failure.kind == "timeout"
    assert bench.tasks == ["fake"]


def test_an_artifact_that_fails_its_trial_is_built_again_on_the_card(bench):
    bench.fails["trial"] = "mismatch"
    assert isinstance(bench.plan(**WAIT), Compiled)
    assert bench.tasks == ["fake", "trial", "card", "load"]


def test_a_trial_that_lacked_memory_gets_a_second_chance(bench):
    bench.fails["trial"] = "memory"
    assert bench.plan(**WAIT).failure.kind == "memory"
    bench.fails.clear()
    assert isinstance(bench.plan(**WAIT), Compiled)
    assert bench.tasks == ["fake", "trial", "trial", "load"]


def test_a_trace_that_saw_other_code_than_the_server_has_is_made_again_on_the_card(bench):
    bench.code = [["comfy.ops", "NVIDIA_MEMORY_CONV_BUG_WORKAROUND", "another value"]]
    bench.plan()
    bench.work()
    assert bench.plan() == Eager("it is being built in the background")
    bench.work()
    assert isinstance(bench.plan(), Compiled)
    assert bench.tasks == ["fake", "trial", "card", "load"]


def test_the_owner_can_have_all_built_on_the_card(bench):
    bench.settings.build_on_card = True
    assert isinstance(bench.plan(**WAIT), Compiled)
    assert bench.tasks == ["card", "load"]


def test_what_a_machine_without_a_card_built_is_found_and_tried_by_one_with_it(bench):
    bench.device, bench.settings.target = torch.device("cpu"), "sm_89"
    assert bench.plan(**WAIT) == Eager("it is built for sm_89, not for this machine")
    bench.work()
    assert bench.tasks == ["fake"]
    bench.device, bench.settings.target, bench.settings.mode = CUDA, None, "cache-only"
    assert isinstance(bench.plan(**WAIT), Compiled)
    assert bench.tasks == ["fake", "trial", "load"]


@pytest.mark.parametrize(
    ("inherited", "allocator", "variables"),
    [
        ({}, "native", {"PYTORCH_CUDA_ALLOC_CONF": "backend:native"}),
        (
            {"PYTORCH_CUDA_ALLOC_CONF": "roundup_power2_divisions:[256:1,>:2],backend:cudaMallocAsync"},
            "native",
            {"PYTORCH_CUDA_ALLOC_CONF": "roundup_power2_divisions:[256:1,>:2],backend:native"},
        ),
        ({"PYTORCH_ALLOC_CONF": ""}, "cudaMallocAsync", {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}),
    ],
)
def test_a_worker_on_the_card_gets_the_allocator_that_the_server_really_has(inherited, allocator, variables):
    assert device_variables({"allocator": allocator}, inherited) == variables
