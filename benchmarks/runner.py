"""Renders one case with one contender on a real server. The benchmark and the check of a card both time through it."""

import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cases import Case, Contender
from checkpoints import file_name
from harness import ComfyServer, Graph, ModelNode, Result, add_node, compiled_share, has_gpu, job_failures, workflow
from harness.graphs import KILN_WIDGETS, vae_workflow
from harness.network_graphs import network_workflow

NODE_PACKS = [Path(__file__).with_name(name) for name in ("benchmark_nodes.py", "published_nodes.py")]
_LORA_STRENGTH = 2.0
_UNTIMED_SEED = 1 << 20
_POLL_S = 0.25
_PROMPT = "a tall clay vase in a brick kiln, " * 20

Alone = Callable[[], contextlib.AbstractContextManager[None]]
"""Gives a context in which nothing else uses the machine."""


@dataclass(frozen=True)
class Render:
    """One prompt. Its times are by the server's own clock, and include waiting for the device."""

    result: Result
    prompt_seconds: float
    run_seconds: float
    """The node that runs the model, with whatever is loaded, compared or recorded in it."""
    step_seconds: list[float]
    compiled_share: float | None
    """Of Kiln's region calls."""
    has_built: bool


class Runner:
    """Several can share a server. With `has_lora`, which needs a published model, that comes before the contender."""

    def __init__(self, contender: Contender, case: Case, server: ComfyServer, *, has_lora: bool = False) -> None:
        self.contender, self.case, self.server = contender, case, server
        self._has_lora = has_lora
        self._untimed_seeds = itertools.count(_UNTIMED_SEED)

    def graph(self, steps: int = 1, seed: int = 0, *, wider: int = 0, counts_flops: bool = False) -> Graph:
        case, contender = self.case, self.contender
        if not case.has_sampler:
            return self._graph_without_sampler()
        node = ("HarnessCountFlops", {}) if counts_flops else contender.node
        graph = workflow(
            case.model,
            size=(case.size + wider, case.size),
            steps=steps,
            seed=seed,
            tokens=case.tokens,
            frames=case.frames,
            checkpoint_dtype=None if contender.loads_floats or counts_flops else case.packing or case.file_dtype,
            kiln=contender.kiln,
            options=self._options(),
            controlnet=1.0 if case.has_controlnet else None,
            before=[*case.model_nodes(on_gpu=has_gpu()), *self._loras()],
            after=[node] if node else [],
        )
        if case.published:
            loader = "HarnessGgufLoader" if case.packing == "q4k" else "BenchmarkLoadRepeated"
            add_node(graph, "loader", loader, unet_name=file_name(case))
        else:
            graph["loader"]["inputs"]["weight_dtype"] = case.weight_dtype
        if case.has_controlnet:
            self._put_contender_on(graph, "controlled", "control_net")
        return graph

    def _graph_without_sampler(self) -> Graph:
        case, kiln, options = self.case, self.contender.kiln, self._options()
        sizes: dict[str, Any] = {"size": case.size, "frames": case.frames or 1}
        if case.is_network:
            graph = network_workflow(case.model, text=_PROMPT, kiln=kiln, options=options, **sizes)
        else:
            graph = vae_workflow(case.model, "VAEDecode", kiln=kiln, options=options, **sizes)
            if case.published:
                add_node(graph, "loader", "VAELoader", vae_name=file_name(case))
        if self.contender.node:
            self._put_contender_on(graph, *(("main_fresh", "value") if case.is_network else ("main_vae", "vae")))
        return graph

    def _put_contender_on(self, graph: Graph, node: str, wire: str) -> None:
        inputs, contender = graph[node]["inputs"], self.contender
        if contender.kiln:
            widgets = KILN_WIDGETS | contender.kiln
            inputs[wire] = add_node(graph, "contender", "KilnCompile", model=inputs[wire], **widgets)
        elif contender.node:
            inputs[wire] = add_node(graph, "contender", "BenchmarkPeer", model=inputs[wire], peer=contender.name)

    def _options(self) -> dict[str, str] | None:
        is_lowered = self.case.lowered_to and self.contender.kiln
        return {"precision": str(self.case.lowered_to)} if is_lowered else self.contender.options

    def _loras(self) -> list[ModelNode]:
        if not self._has_lora:
            return []
        return [("LoraLoaderModelOnly", {"lora_name": file_name(self.case), "strength_model": _LORA_STRENGTH})]

    def render(self, graph: Graph) -> Render:
        before = self._status()
        prompt = self.server.queue(graph)
        result = self.server.wait(prompt, timeout=None).checked()
        after = self._status()
        seconds = self.server.get(f"/benchmark/seconds/{prompt}")
        return Render(
            result,
            seconds["prompt"],
            seconds["run"],
            result.step_seconds or [seconds["run"]],
            compiled_share(after, before) if after else None,
            has_built=after.get("compiles") != before.get("compiles"),
        )

    def build(self, steps: int, alone: Alone) -> bool:
        """Renders once, and waits for the jobs that this gave Kiln. Returns whether there were any."""
        earlier = {job["id"] for job in self._jobs()}
        self.render(self.graph(steps, next(self._untimed_seeds)))
        self.settle(alone)
        return any(job["id"] not in earlier for job in self._jobs())

    def warm_up(self, steps: int, quiet_runs: int = 1, alone: Alone = contextlib.nullcontext) -> None:
        """Renders until that many runs in a row have given Kiln no job."""
        quiet = 0
        while quiet < quiet_runs:
            quiet = 0 if self.build(steps, alone) else quiet + 1

    def settle(self, alone: Alone = contextlib.nullcontext) -> None:
        """Waits for Kiln's jobs. Its timings decide what `auto` keeps, so they get the machine to themselves."""
        while any(job["state"] in ("queued", "running") for job in self._jobs()):
            if timing := self._running_timing():
                with alone():
                    while self._running_timing() == timing:
                        time.sleep(_POLL_S)
            else:
                time.sleep(_POLL_S)

    def failures(self) -> list[str]:
        return job_failures({"jobs": self._jobs()})

    def report(self) -> str:
        return str(self.server.get("/kiln/models")["report"])

    def _status(self) -> dict[str, Any]:
        return self.server.status() if self.contender.kiln is not None else {}

    def _jobs(self) -> list[dict[str, Any]]:
        return list(self._status().get("jobs", []))

    def _running_timing(self) -> object:
        return next((job["id"] for job in self._jobs() if (job["state"], job["recipe"]) == ("running", "timing")), None)
