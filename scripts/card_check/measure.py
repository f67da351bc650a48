"""A timing part: one server at ComfyUI's default flags, which compiles beside the other parts and is timed alone."""

import os
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import MAIN, ComfyServer, Graph, ModelNode, Result, add_node, compiled_share, job_failures, workflow
from harness.graphs import vae_workflow

from .cases import FULL, TINY, UNTIMED_STEPS, VAE
from .checkpoints import ensure_files, file_name
from .figures import CORE, EAGER, KILN, LORA, SHORT, Figure
from .turns import turn

NODES = Path(__file__).with_name("card_check_nodes.py")
FIGURES = "figures"
_LORA_STRENGTH = 2.0
_MOST_ROUNDS = 3
_ENOUGH_S = 2.0
"""Once a setting's rounds have taken this long, no other starts."""


@dataclass(frozen=True)
class Timing:
    case: str
    contender: str
    """KILN brings eager along, which is then the reference of both."""
    settings: Sequence[str]
    pretend: bool


def run_timing(timing: Timing, folder: Path) -> None:
    """`folder` is the part's own, within the one that all parts share."""
    shared = folder.parent
    environment: dict[str, str | Path] = {
        "KILN_INTERMEDIATES": os.environ.get("KILN_INTERMEDIATES") or shared / "intermediates",
        # The watchdog takes a worker that is suspended for one that has stalled.
        "KILN_STALL_S": "3600",
        "TORCHINDUCTOR_CACHE_DIR": shared / f"inductor-{timing.case}",
        # Each part would otherwise start a process for every core.
        "TORCHINDUCTOR_COMPILE_THREADS": "1" if timing.pretend else "3",
    }
    with ThreadPoolExecutor(1) as writer:
        case = (TINY if timing.pretend else FULL)[timing.case]
        written = writer.submit(ensure_files, timing.case, case, shared / "models")
        has_kiln = timing.contender == KILN
        with ComfyServer(
            folder, env=environment, kiln=has_kiln, extra_packs=[NODES], models=shared / "models"
        ) as server:
            written.result()
            _Bench(timing, server).run()


class _Bench:
    def __init__(self, timing: Timing, server: ComfyServer) -> None:
        self._timing, self._server = timing, server
        self._case = (TINY if timing.pretend else FULL)[timing.case]
        self._contenders = [EAGER, KILN] if timing.contender == KILN else [CORE]

    def run(self) -> None:
        first = self._timing.settings[0]
        # Such a part has the card to itself, and torch.compile must see the weights as they will be kept.
        if first == SHORT:
            self._hold_memory()
        self._server.render(self._graph(self._timing.contender, first, steps=2)).checked()
        for setting in self._timing.settings:
            with turn(self._server.folder):
                if setting == SHORT and first != SHORT:
                    try:
                        self._hold_memory()
                        self._time(setting)
                    finally:
                        # The other parts must find their memory again when they resume.
                        self._server.stop()
                else:
                    self._time(setting)

    def _hold_memory(self) -> None:
        graph: Graph = {}
        add_node(graph, "hold", "CardCheckHoldMemory", leave_gb=self._case.weights_gb / 2 + self._case.working_gb)
        self._server.render(graph).checked()

    def _time(self, setting: str) -> None:
        seconds: dict[str, list[float]] = {contender: [] for contender in self._contenders}
        started = time.monotonic()
        for _ in range(_MOST_ROUNDS):
            for contender, steps in seconds.items():
                self._render(contender, setting, steps).save(self._server.folder.parent / FIGURES)
            if time.monotonic() - started > _ENOUGH_S:
                break

    def _render(self, contender: str, setting: str, steps: list[float]) -> Figure:
        """Adds the timed steps to `steps`."""
        graph = self._graph(contender, setting, self._case.steps)
        result, compiled, problems = self._run_kiln(graph) if contender == KILN else (self._run(graph), None, [])
        is_vae = self._timing.case == VAE
        all_steps = result.history["outputs"][f"{MAIN}_vae"]["seconds"] if is_vae else result.step_seconds
        steps += all_steps[UNTIMED_STEPS:]
        state = self._server.get("/card_check/state")
        if contender == CORE:
            compiled = float(state["graphs"] > 0)
        median = statistics.median(steps)
        return Figure(
            self._timing.case, setting, contender, median, state["on_card"], compiled, problems, result.latent
        )

    def _run(self, graph: Graph) -> Result:
        return self._server.render(graph).checked()

    def _run_kiln(self, graph: Graph) -> tuple[Result, float, list[str]]:
        # A setting can need artifacts of its own, and the steps of a render that builds them are of no use.
        for _ in range(2):
            before = self._server.status()
            result = self._run(graph)
            after = self._server.status()
            if not (has_built := after["compiles"] != before["compiles"]):
                break
        print(result.history["outputs"]["report"]["text"][0], flush=True)
        problems = job_failures(after) + ["it compiled while it was timed"] * has_built
        return result, compiled_share(after, before), problems

    def _graph(self, contender: str, setting: str, steps: int) -> Graph:
        case, name = self._case, file_name(self._timing.case)
        kiln: dict[str, Any] | None = {} if contender == KILN else None
        if self._timing.case == VAE:
            decode = "CardCheckTimedDecode"
            graph = vae_workflow(case.seeded, decode, size=case.size, kiln=kiln, report=kiln is not None, repeats=steps)
            add_node(graph, "loader", "VAELoader", vae_name=name)
            return graph
        lora: ModelNode = ("LoraLoaderModelOnly", {"lora_name": name, "strength_model": _LORA_STRENGTH})
        # On a CPU, `cudagraphs` only traces. Inductor would take minutes.
        core: ModelNode = ("TorchCompileModel", {"backend": "cudagraphs" if self._timing.pretend else "inductor"})
        graph = workflow(
            case.seeded,
            size=case.size,
            steps=steps,
            tokens=case.tokens,
            frames=case.frames,
            kiln=kiln,
            options={"precision": case.precision} if kiln is not None and case.precision != "model" else None,
            before=[lora] if setting in (LORA, SHORT) else [],
            after=[core] if contender == CORE else [],
            report=kiln is not None,
        )
        add_node(
            graph, "loader", "HarnessGgufLoader" if case.packing == "q4k" else "CardCheckLoadRepeated", unet_name=name
        )
        return graph
