"""Measures one case. Each contender has a server of its own, so that its peak memory is its own.

Eager and Kiln's Inductor stay for the whole case. The others visit one at a time, since all would not fit in memory,
and take turns with those two, so that a change in the machine's load reaches every side of a ratio.
"""

import itertools
import statistics
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cases import CASES, CONTENDERS, EAGER, FLOATS, KILN, Case, Contender
from harness import (
    ComfyServer,
    Graph,
    RenderError,
    Result,
    ServerError,
    compiled_share,
    has_gpu,
    job_failures,
    relative_error,
    workflow,
)
from harness.graphs import vae_workflow

NODES = Path(__file__).with_name("benchmark_nodes.py")
_NEW_WIDTH = 64
_UNTIMED_SEED = 1 << 20
_QUIET_RUNS_OF_AUTO = 5
_HOST_BOUND_SIZE, _HOST_BOUND_STEPS = 32, 50


@dataclass(frozen=True)
class Settings:
    size: int
    steps: int
    rounds: int
    test_models: bool
    visitors: list[str] | None
    """Only these, of those that a case names."""
    paged: bool
    """Whether ComfyUI manages VRAM as it does by default. Keeping the weights on the card is faster."""


@dataclass
class Figures:
    """One contender's. Peak memory covers its server's life up to the last timed step, and leaves out any worker."""

    name: str
    seconds: float = 0.0
    speedup: float = 1.0
    """Against eager's steps in the same rounds."""
    kiln_lead: float = 1.0
    """How many times as fast Kiln's Inductor was in the same rounds."""
    error: float = 0.0
    error_to_floats: float | None = None
    """With a quantised file, against the bf16 one."""
    compiled_share: float | None = None
    peak_bytes: dict[str, int] = field(default_factory=dict)
    first_picture_s: dict[str, float] = field(default_factory=dict)
    all_built_s: float | None = None
    """From queueing the cold picture until the builds that follow it have ended too."""
    failure: str = ""


@dataclass
class Measurement:
    case: str
    versions: dict[str, str] = field(default_factory=dict)
    flops: int = 0
    peak_flops_per_s: float = 0.0
    figures: list[Figures] = field(default_factory=list)


def default_steps() -> int:
    """A step takes seconds on a CPU, and one is enough. On a GPU, one would mostly measure the sampler's start."""
    return 20 if has_gpu() else 1


class _Side:
    def __init__(self, contender: Contender, case: Case, settings: Settings, scratch: Path) -> None:
        self.figures = Figures(contender.name)
        self.all_seconds: list[float] = []
        self._contender, self._case, self._settings = contender, case, settings
        self._folder = scratch / contender.name
        self.server = self._start()
        self._built: dict[str, Any] | None = None

    def _start(self) -> ComfyServer:
        # Core's cache outlives a restart, as Kiln's does, and starts empty too.
        env: dict[str, str | Path] = {"TORCHINDUCTOR_CACHE_DIR": self._folder / "inductor"}
        if self._case.is_host_bound:
            env["OMP_NUM_THREADS"] = "1"
        has_kiln = self._contender.kiln is not None
        flags = self._case.flags(keeps_on_card=has_gpu() and not self._settings.paged)
        return ComfyServer(self._folder, flags=flags, env=env, kiln=has_kiln, extra_packs=[NODES])

    def graph(self, steps: int = 1, seed: int = 0, wider: int = 0, counted: bool = False) -> Graph:
        case, contender, size = self._case, self._contender, self._settings.size
        if case.is_vae:
            return vae_workflow(case.model, "VAEDecode", size=size, kiln=contender.kiln)
        node = ("HarnessCountFlops", {}) if counted else contender.node
        graph = workflow(
            case.test_model if self._settings.test_models else case.model,
            size=(size + wider, size),
            steps=steps,
            seed=seed,
            checkpoint_dtype=None if contender.loads_floats or counted else case.packing,
            kiln=contender.kiln,
            options=contender.options,
            before=case.model_nodes(on_gpu=has_gpu()),
            after=[node] if node else [],
        )
        graph["loader"]["inputs"]["weight_dtype"] = case.weight_dtype
        return graph

    def render(self, graph: Graph) -> tuple[Result, float]:
        started = time.perf_counter()
        prompt = self.server.queue(graph)
        while not self.server.finished(prompt, timeout=1):
            pass
        seconds = time.perf_counter() - started
        return self.server.wait(prompt).checked(), seconds

    def first_picture(self, name: str, wider: int = 0) -> None:
        if self._contender.keeps_drafts:
            self.server.post("/harness/keep_worker")
        started = time.perf_counter()
        self.figures.first_picture_s[name] = self.render(self.graph(wider=wider))[1]
        print(f"  {self.figures.name}, first picture, {name}: {self.figures.first_picture_s[name]:.1f} s", flush=True)
        if self._contender.kiln is None:
            return
        if not self._contender.keeps_drafts:
            self._settle()
            if name == "cold":
                self.figures.all_built_s = time.perf_counter() - started
                self._warm_up()
        self._built = self.server.status()
        # Otherwise this would time ComfyUI against itself.
        if failures := job_failures(self._built):
            raise RenderError(failures[0])
        if not self._built["calls"]["compiled"]:
            raise RenderError(self.server.get("/kiln/models")["report"])

    def _warm_up(self) -> None:
        """New code is compared with eager in its first run. `auto` also tries rivals, and times one step in eager."""
        needed, quiet = _QUIET_RUNS_OF_AUTO if self.figures.name == "auto" else 1, 0
        seeds = itertools.count(_UNTIMED_SEED)
        while quiet < needed:
            built = self.server.status()["compiles"]
            self.render(self.graph(seed=next(seeds)))
            self._settle()
            quiet = quiet + 1 if self.server.status()["compiles"] == built else 0

    def _settle(self) -> None:
        while any(job["state"] in ("queued", "running") for job in self.server.status()["jobs"]):
            time.sleep(0.5)

    def timed(self, seed: int) -> tuple[Result, list[float]]:
        result, whole = self.render(self.graph(self._settings.steps, seed))
        seconds = [whole] if self._case.is_vae else result.step_seconds
        self.all_seconds += seconds
        return result, seconds

    def conclude(self) -> None:
        self.figures.seconds = statistics.median(self.all_seconds)
        self.figures.peak_bytes = self.server.peak_memory()
        if self._built is not None:
            status = self.server.status()
            if status["compiles"] != self._built["compiles"]:
                raise RenderError("Kiln compiled during the timed renders, so their times include builds.")
            self.figures.compiled_share = compiled_share(status, self._built)
        if self._case.times_starts and self.figures.name in (EAGER, KILN, "core", "auto"):
            self.server.stop()
            self.server = self._start()
            self.first_picture("restart")
            self.first_picture("new size", _NEW_WIDTH)


def measure(name: str, settings: Settings) -> Measurement:
    case, measurement = CASES[name], Measurement(name)
    if case.is_host_bound:
        settings = replace(settings, size=_HOST_BOUND_SIZE, steps=_HOST_BOUND_STEPS)
    visitors = [
        contender
        for contender in map(CONTENDERS.__getitem__, case.visitors)
        if not (contender.cpu_only if has_gpu() else contender.gpu_only)
        and (settings.visitors is None or contender.name in settings.visitors)
    ]
    print(name, flush=True)
    with tempfile.TemporaryDirectory(prefix="kiln-benchmark-") as scratch:
        sides: list[_Side] = []
        try:
            for contender in (CONTENDERS[EAGER], CONTENDERS[KILN]):
                sides.append(_Side(contender, case, settings, Path(scratch)))
                sides[-1].server.write_seeded_files(sides[-1].graph())
                sides[-1].first_picture("cold")
            eager, kiln = sides
            for visitor in visitors:
                measurement.figures.append(_visit(_Side(visitor, case, settings, Path(scratch)), eager, kiln, settings))
            if not kiln.all_seconds:
                _take_turns([eager, kiln], settings)
            system = eager.server.get("/system_stats")["system"]
            measurement.versions = {"ComfyUI": system["comfyui_version"], "torch": system["pytorch_version"]}
            for side in sides:
                side.conclude()
            if not case.is_vae:
                prompt = eager.server.queue(eager.graph(counted=True))
                eager.server.wait(prompt).checked()
                measurement.flops = sum(map(sum, eager.server.get(f"/harness/flops/{prompt}").values()))
                measurement.peak_flops_per_s = eager.server.get(f"/benchmark/peak/{case.precision}")
        finally:
            for side in sides:
                side.server.stop()
    kiln.figures.speedup = eager.figures.kiln_lead = eager.figures.seconds / kiln.figures.seconds
    measurement.figures[:0] = [eager.figures, kiln.figures]
    return measurement


def _visit(visitor: _Side, eager: _Side, kiln: _Side, settings: Settings) -> Figures:
    """A peer that cannot run this model is a result too."""
    figures = visitor.figures
    try:
        visitor.first_picture("cold")
        eager_s, kiln_s, own_s = _take_turns([eager, kiln, visitor], settings)
        figures.speedup, figures.kiln_lead = eager_s / own_s, own_s / kiln_s
        visitor.conclude()
    except (RenderError, ServerError) as error:
        figures.failure = str(error).strip().splitlines()[0]
        print(f"  {figures.name} failed: {error}", flush=True)
    finally:
        visitor.server.stop()
    return figures


def _take_turns(sides: list[_Side], settings: Settings) -> list[float]:
    """Each side's median step in these rounds. The first side is eager."""
    seconds: list[list[float]] = [[] for _ in sides]
    for seed in range(settings.rounds):
        results = []
        for side, own in zip(sides, seconds, strict=True):
            result, steps = side.timed(seed)
            own += steps
            results.append(result)
            side.figures.error = max(side.figures.error, relative_error(result.latent, results[0].latent))
        if sides[-1].figures.name == FLOATS:
            for side, result in zip(sides[:-1], results, strict=False):
                side.figures.error_to_floats = relative_error(result.latent, results[-1].latent)
        print("  " + ", ".join(f"{side.figures.name} {side.all_seconds[-1]:.3f} s" for side in sides), flush=True)
    return list(map(statistics.median, seconds))
