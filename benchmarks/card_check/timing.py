"""A timing part: one server at ComfyUI's default flags, which compiles beside the other parts and is timed alone."""

import contextlib
import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cases import CONTENDERS, CORE, EAGER, PUBLISHED, Case
from checkpoints import ensure_files
from harness import ComfyServer, Graph, add_node
from runner import NODE_PACKS, Alone, Render, Runner

from .figures import PLAIN, SHORT, Figure
from .turns import turn

FIGURES = "figures"
_UNTIMED_STEPS = 2
_MOST_LATER_PROMPTS = 3
_ENOUGH_S = 2.0
"""Once a contender's later prompts have taken this long, no other starts."""


@dataclass(frozen=True)
class Timing:
    case: str
    contenders: Sequence[str]
    """They share the server, since a card may have room for the model only once."""
    settings: Sequence[str]
    pretend: bool


def checked_case(name: str, *, pretend: bool) -> Case:
    return PUBLISHED[name].with_test_model() if pretend else PUBLISHED[name]


def run_timing(timing: Timing, folder: Path) -> None:
    """`folder` is the part's own, within the one that all parts share."""
    shared, case = folder.parent, checked_case(timing.case, pretend=timing.pretend)
    environment: dict[str, str | Path] = {
        "KILN_INTERMEDIATES": os.environ.get("KILN_INTERMEDIATES") or shared / "intermediates",
        # The watchdog takes a worker that is suspended for one that has stalled.
        "KILN_STALL_S": "3600",
        "TORCHINDUCTOR_CACHE_DIR": shared / f"inductor-{timing.case}",
        # Each part would otherwise start a process for every core.
        "TORCHINDUCTOR_COMPILE_THREADS": "1" if timing.pretend else "3",
    }
    models, has_kiln = shared / "models", any(CONTENDERS[name].kiln for name in timing.contenders)
    with ThreadPoolExecutor(1) as writer:
        written = writer.submit(ensure_files, case, models)
        with ComfyServer(folder, env=environment, kiln=has_kiln, extra_packs=NODE_PACKS, models=models) as server:
            written.result()
            _Timer(timing, case, server).run()


class _Timer:
    def __init__(self, timing: Timing, case: Case, server: ComfyServer) -> None:
        self._timing, self._case, self._server = timing, case, server

    def run(self) -> None:
        in_turn = partial(turn, self._server.folder)
        for setting in self._timing.settings:
            if setting != SHORT:
                self._time_setting(setting, in_turn)
            elif len(self._timing.settings) == 1:
                # Such a part has the card to itself, and torch.compile must see the weights as they will be kept.
                self._hold_memory()
                self._time_setting(setting, in_turn)
            else:
                with in_turn():
                    try:
                        self._hold_memory()
                        self._time_setting(setting, contextlib.nullcontext)
                    finally:
                        # The other parts must find their memory again when they resume.
                        self._server.stop()

    def _hold_memory(self) -> None:
        graph: Graph = {}
        model = self._case.published_model
        add_node(graph, "hold", "BenchmarkHoldMemory", leave_gb=model.weights_gb / 2 + model.working_gb)
        self._server.render(graph).checked()

    def _time_setting(self, setting: str, alone: Alone) -> None:
        for name in self._timing.contenders:
            runner = Runner(CONTENDERS[name], self._case, self._server, has_lora=setting != PLAIN)
            self._time(runner, setting, alone).save(self._server.folder.parent / FIGURES)

    def _time(self, runner: Runner, setting: str, alone: Alone) -> Figure:
        graph, name = runner.graph(self._case.steps), runner.contender.name
        # This loads and patches the weights too, so that no contender's first prompt pays for that.
        runner.build(_UNTIMED_STEPS, alone)
        with alone():
            first = runner.render(graph)
        if runner.contender.kiln:
            runner.settle(alone)
            runner.warm_up(_UNTIMED_STEPS, alone=alone)
        later: list[Render] = []
        with alone():
            while len(later) < _MOST_LATER_PROMPTS and sum(render.prompt_seconds for render in later) < _ENOUGH_S:
                later.append(runner.render(graph))
        state = self._server.get("/benchmark/state")
        problems = runner.failures()
        if any(render.has_built for render in later):
            problems.append("it compiled while it was timed")
        if name not in (EAGER, CORE):
            print(f"{name}, {setting}:\n{runner.report()}", flush=True)
        return Figure(
            self._timing.case,
            setting,
            name,
            first.prompt_seconds,
            statistics.median(render.prompt_seconds for render in later),
            statistics.median(seconds for render in later for seconds in render.step_seconds),
            state["on_card"],
            float(state["graphs"] > 0) if name == CORE else later[-1].compiled_share,
            problems,
            later[-1].result.latent,
        )
