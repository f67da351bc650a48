"""Measures one case. Each contender has a server of its own, so that its peak memory is its own.

Eager and one of Kiln's contenders stay for the whole case. The others visit one at a time, since all would not
fit in memory, and take turns with those two, so that a change in the machine's load reaches every side of a ratio.
"""

import statistics
import tempfile
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from cases import CASES, CONTENDERS, CORE, DEFAULTS, EAGER, FLOATS, INDUCTOR, Case, Contender
from checkpoints import ensure_files
from harness import MODELS_FOLDER, ComfyServer, RenderError, ServerError, has_gpu, relative_error
from mocked import MockCard
from runner import NODE_PACKS, Render, Runner

_NEW_WIDTH = 64
_QUIET_RUNS_OF_AUTO = 5
"""It also tries rivals, and times steps in eager."""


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
    """The median step."""
    run_seconds: float = 0.0
    prompt_seconds: float = 0.0
    speedup: float = 1.0
    run_speedup: float = 1.0
    prompt_speedup: float = 1.0
    """These three are against eager in the same rounds."""
    kiln_lead: float = 1.0
    kiln_run_lead: float = 1.0
    """How many times as fast the Kiln that stays was in the same rounds."""
    error: float = 0.0
    error_to_floats: float | None = None
    """With a quantised file, against the bf16 one."""
    compiled_share: float | None = None
    peak_bytes: dict[str, int] = field(default_factory=dict)
    first_picture_s: dict[str, float] = field(default_factory=dict)
    all_built_s: float | None = None
    """From queueing the cold picture until the builds that follow it have ended too."""
    card_counts: dict[str, int] = field(default_factory=dict)
    """What the mock card was asked to do in the last timed prompt."""
    report: str = ""
    """Kiln's, after that prompt."""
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


@dataclass(frozen=True)
class _Medians:
    step: float
    run: float
    prompt: float

    @classmethod
    def of(cls, renders: list[Render]) -> "_Medians":
        return cls(
            statistics.median(seconds for render in renders for seconds in render.step_seconds),
            statistics.median(render.run_seconds for render in renders),
            statistics.median(render.prompt_seconds for render in renders),
        )


class _Side:
    def __init__(self, contender: Contender, case: Case, settings: Settings, scratch: Path) -> None:
        self.figures = Figures(contender.name)
        self.renders: list[Render] = []
        self._contender, self._case, self._settings = contender, case, settings
        self._folder = scratch / contender.name
        # The files of published models take gigabytes, and go with the case.
        self._models = scratch / "models" if case.published else MODELS_FOLDER
        if case.published:
            ensure_files(case, self._models)
        self._card = MockCard(self._folder / "card", values=False) if case.is_mocked else None
        self.runner = self._start()

    def _start(self) -> Runner:
        # Core's cache outlives a restart, as Kiln's does, and starts empty too.
        env: dict[str, str | Path] = {"TORCHINDUCTOR_CACHE_DIR": self._folder / "inductor"}
        env.update(self._contender.env or {})
        if self._case.has_one_thread:
            env["OMP_NUM_THREADS"] = "1"
        has_kiln = self._contender.kiln is not None
        flags = self._case.flags(keeps_on_card=has_gpu() and not self._settings.paged)
        server = ComfyServer(
            self._folder,
            flags=flags,
            env=env,
            kiln=has_kiln,
            extra_packs=NODE_PACKS,
            models=self._models,
            card=self._card,
        )
        return Runner(self._contender, self._case, server)

    def stop(self) -> None:
        self.runner.server.stop()
        for violation in self._card.violations() if self._card else ():
            print(f"  {self.figures.name} broke a rule of the mock card: {violation}", flush=True)

    def start_cold(self) -> None:
        runner, kiln = self.runner, self._contender.kiln
        runner.server.write_seeded_files(runner.graph())
        started = time.perf_counter()
        self._first_picture("cold")
        if self._contender.keeps_drafts:
            return
        if kiln is not None:
            self.figures.all_built_s = time.perf_counter() - started
        # On a card, later runs replay what the first whole one has recorded.
        is_on_card = self._card is not None or has_gpu()
        if kiln is not None or is_on_card:
            quiet_runs = _QUIET_RUNS_OF_AUTO if kiln and kiln["backend"] == "auto" else 1
            runner.warm_up(self._case.steps if is_on_card else 1, quiet_runs)

    def _first_picture(self, name: str, wider: int = 0) -> None:
        if self._contender.keeps_drafts:
            self.runner.server.post("/harness/keep_worker")
        seconds = self.figures.first_picture_s[name] = self.runner.render(self.runner.graph(wider=wider)).prompt_seconds
        print(f"  {self.figures.name}, first picture, {name}: {seconds:.1f} s", flush=True)
        if not self._contender.keeps_drafts:
            self.runner.settle()
        if failures := self.runner.failures():
            raise RenderError(failures[0])

    def timed(self, seed: int) -> Render:
        before = self._card.counts() if self._card else None
        self.renders.append(self.runner.render(self.runner.graph(self._case.steps, seed)))
        if self._card and before:
            self.figures.card_counts = asdict(self._card.counts() - before)
        return self.renders[-1]

    def conclude(self) -> None:
        figures, medians = self.figures, _Medians.of(self.renders)
        figures.seconds, figures.run_seconds, figures.prompt_seconds = medians.step, medians.run, medians.prompt
        figures.peak_bytes = self.runner.server.peak_memory()
        if self._card and self._card.violations():
            raise RenderError("A rule of the mock card was broken.")
        if self._contender.kiln is not None:
            self._conclude_kiln()
        if self._case.times_starts and figures.name in (EAGER, INDUCTOR, DEFAULTS, CORE, "auto"):
            self.stop()
            self.runner = self._start()
            self._first_picture("restart")
            self._first_picture("new size", _NEW_WIDTH)

    def _conclude_kiln(self) -> None:
        self.figures.report = self.runner.report()
        self.figures.compiled_share = statistics.mean(render.compiled_share or 0 for render in self.renders)
        if any(render.has_built for render in self.renders):
            raise RenderError("Kiln compiled during the timed renders, so their times include builds.")
        if failures := self.runner.failures():
            raise RenderError(failures[0])
        # Otherwise this would time ComfyUI against itself.
        if not self.figures.compiled_share:
            raise RenderError(f"No compiled code ran.\n{self.figures.report}")


def measure(name: str, settings: Settings, kept: Path | None = None) -> Measurement:
    """With `kept`, the servers' folders are in there and stay, caches included."""
    case, measurement = _as_asked(CASES[name], settings), Measurement(name)
    visitors = [
        contender
        for contender in map(CONTENDERS.__getitem__, case.visitors)
        if not (contender.cpu_only if has_gpu() else contender.gpu_only)
        and (settings.visitors is None or contender.name in settings.visitors)
    ]
    print(name, flush=True)
    with tempfile.TemporaryDirectory(prefix="kiln-benchmark-") as scratch:
        folder = kept.resolve() / name if kept else Path(scratch)
        sides: list[_Side] = []
        try:
            for contender in (CONTENDERS[EAGER], CONTENDERS[case.kiln]):
                sides.append(_Side(contender, case, settings, folder))
                sides[-1].start_cold()
            eager, kiln = sides
            for visitor in visitors:
                measurement.figures.append(_visit(_Side(visitor, case, settings, folder), eager, kiln, settings))
            if not kiln.renders:
                _take_turns([eager, kiln], settings.rounds)
            system = eager.runner.server.get("/system_stats")["system"]
            measurement.versions = {"ComfyUI": system["comfyui_version"], "torch": system["pytorch_version"]}
            for side in sides:
                side.conclude()
            if case.precision and case.has_sampler and not case.has_controlnet:
                _count_flops(eager.runner, measurement)
        finally:
            for side in sides:
                side.stop()
    for side in sides:
        _set_ratios(side.figures, *(_Medians.of(each.renders) for each in (eager, kiln, side)))
    measurement.figures[:0] = [eager.figures, kiln.figures]
    return measurement


def _as_asked(case: Case, settings: Settings) -> Case:
    case = case.with_test_model() if settings.test_models else case
    return replace(case, size=case.size or settings.size, steps=case.steps or settings.steps)


def _count_flops(eager: Runner, measurement: Measurement) -> None:
    prompt = eager.server.queue(eager.graph(counts_flops=True))
    eager.server.wait(prompt).checked()
    measurement.flops = sum(map(sum, eager.server.get(f"/harness/flops/{prompt}").values()))
    measurement.peak_flops_per_s = eager.server.get(f"/benchmark/peak/{eager.case.precision}")


def _set_ratios(figures: Figures, eager: _Medians, kiln: _Medians, own: _Medians) -> None:
    figures.speedup, figures.kiln_lead = eager.step / own.step, own.step / kiln.step
    figures.run_speedup, figures.kiln_run_lead = eager.run / own.run, own.run / kiln.run
    figures.prompt_speedup = eager.prompt / own.prompt


def _visit(visitor: _Side, eager: _Side, kiln: _Side, settings: Settings) -> Figures:
    """A peer that cannot run this model is a result too."""
    figures = visitor.figures
    try:
        visitor.start_cold()
        _set_ratios(figures, *_take_turns([eager, kiln, visitor], settings.rounds))
        visitor.conclude()
    except (RenderError, ServerError) as error:
        figures.failure = str(error).strip().splitlines()[0]
        print(f"  {figures.name} failed: {error}", flush=True)
    finally:
        visitor.stop()
    return figures


def _take_turns(sides: list[_Side], rounds: int) -> list[_Medians]:
    """Each side's times in these rounds. The first side is eager."""
    for seed in range(rounds):
        latents = [side.timed(seed).result.latent for side in sides]
        if not sides[0].runner.case.is_mocked:
            _note_errors(sides, latents)
        runs = (f"{side.figures.name} {side.renders[-1].run_seconds:.3f} s" for side in sides)
        print(f"  runs: {', '.join(runs)}", flush=True)
    return [_Medians.of(side.renders[-rounds:]) for side in sides]


def _note_errors(sides: list[_Side], latents: list[Any]) -> None:
    for side, latent in zip(sides, latents, strict=True):
        side.figures.error = max(side.figures.error, relative_error(latent, latents[0]))
        if sides[-1].figures.name == FLOATS and side is not sides[-1]:
            side.figures.error_to_floats = relative_error(latent, latents[-1])
