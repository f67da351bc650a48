"""Measures one case on two servers, one without Kiln and one with it."""

import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cases import CASES
from harness import ComfyServer, Graph, RenderError, compiled_share, has_gpu, job_failures, relative_error, workflow

KILN = {"backend": "inductor", "mode": "wait", "on_failure": "error"}
JOB_POLL_S = 0.5


@dataclass(frozen=True)
class Settings:
    size: int
    steps: int
    rounds: int
    test_models: bool


@dataclass(frozen=True)
class Side:
    """One server's figures. Peak memory covers its whole life, and leaves out Kiln's worker."""

    step_seconds: list[float]
    seconds_per_step: float
    peak_bytes: dict[str, int]


@dataclass(frozen=True)
class Measurement:
    case: str
    model: str
    flags: list[str]
    versions: dict[str, str]
    eager: Side
    kiln: Side
    speedup: float
    relative_error: float
    compiled_share: float
    compiles: int
    cache_hits: int
    build_seconds: float


def measure(name: str, settings: Settings, cache: Path | None) -> Measurement:
    case = CASES[name]
    model = case.test_model if settings.test_models else case.model
    graph = partial(workflow, model, size=settings.size, before=case.model_nodes)
    with (
        tempfile.TemporaryDirectory(prefix="kiln-benchmark-") as scratch,
        ComfyServer(Path(scratch, "eager"), flags=case.flags, kiln=False) as eager,
        ComfyServer(Path(scratch, "kiln"), flags=case.flags, env={"KILN_CACHE_DIR": cache} if cache else {}) as kiln,
    ):
        # One untimed step each loads the model, and builds and verifies the artifacts.
        print(f"{name}: building", flush=True)
        build_seconds = _time_builds(kiln, graph(steps=1, kiln=KILN))
        built = kiln.status()
        if compiled_share(built) == 0:
            raise RenderError("\n".join(["No compiled code ran.", *job_failures(built), kiln.log_tail()]))
        print(f"{name}: warming up the eager server", flush=True)
        eager.render(graph(steps=1), timeout=None).checked()

        eager_seconds: list[float] = []
        kiln_seconds: list[float] = []
        errors = []
        # The servers take turns, so that a change in the machine's load reaches both.
        for seed in range(settings.rounds):
            expected = eager.render(graph(steps=settings.steps, seed=seed), timeout=None).checked()
            actual = kiln.render(graph(steps=settings.steps, seed=seed, kiln=KILN), timeout=None).checked()
            eager_seconds += expected.step_seconds
            kiln_seconds += actual.step_seconds
            errors.append(relative_error(actual.latent, expected.latent))
            print(f"{name}: eager {eager_seconds[-1]:.3f} s, Kiln {kiln_seconds[-1]:.3f} s", flush=True)

        status = kiln.status()
        if status["compiles"] != built["compiles"]:
            raise RenderError("Kiln compiled during the timed renders, so their times include builds.")
        eager_side, kiln_side = _side(eager, eager_seconds), _side(kiln, kiln_seconds)
        return Measurement(
            case=name,
            model=model,
            flags=case.flags,
            versions=_versions(eager),
            eager=eager_side,
            kiln=kiln_side,
            speedup=eager_side.seconds_per_step / kiln_side.seconds_per_step,
            relative_error=max(errors),
            compiled_share=compiled_share(status, built),
            compiles=status["compiles"],
            cache_hits=status["cache_hits"],
            build_seconds=build_seconds,
        )


def default_steps() -> int:
    """A step takes seconds on a CPU, and one is enough. On a GPU, one would mostly measure the sampler's start."""
    return 20 if has_gpu() else 1


def _time_builds(server: ComfyServer, graph: Graph) -> float:
    """Render, and return the seconds during which Kiln had a job under way."""
    prompt_id = server.queue(graph)
    building = 0.0
    previous = time.monotonic()
    while not server.finished(prompt_id, timeout=JOB_POLL_S):
        now = time.monotonic()
        if any(job["state"] in ("queued", "running") for job in server.status()["jobs"]):
            building += now - previous
        previous = now
    server.wait(prompt_id).checked()
    return building


def _side(server: ComfyServer, step_seconds: list[float]) -> Side:
    return Side(step_seconds, statistics.median(step_seconds), server.peak_memory())


def _versions(server: ComfyServer) -> dict[str, str]:
    system: dict[str, Any] = server.get("/system_stats")["system"]
    return {"ComfyUI": system["comfyui_version"], "torch": system["pytorch_version"]}
