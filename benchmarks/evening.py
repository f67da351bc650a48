"""An evening at the defaults: mixed prompts from an empty cache, and then what a restart and new sizes cost.

One server has Kiln's switch on and the other has no Kiln. They take turns, so Kiln builds during the pauses too.
"""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

from harness import ComfyServer, Graph, RenderError, Result, SeededFile, add_node, compiled_share, lora, workflow
from harness import relative_error as error_of
from runner import NODE_PACKS

MODEL = "sd15"
PROMPTS = 30
_SHAPES = ((1, 1), (1, 1), (0.75, 1.25), (1, 1), (1.25, 0.75), (0.92, 1.05), (1, 1))
"""Width and height, as shares of the size. The sixth is an odd crop."""
_NEW_SHAPES = ((0.875, 0.875), (1.125, 0.875), (0.8, 0.95), (1.02, 1.02), (0.7, 1.1))
_HIRES = 1.25
_RESTARTS = 3


@dataclass
class Evening:
    """Each pair is without Kiln, and then with it."""

    size: int
    steps: int
    cpu_s: list[tuple[float, float]] = field(default_factory=list)
    """After each prompt, since the servers were ready. The last has the builds that were still open too."""
    prompt_s: list[tuple[float, float]] = field(default_factory=list)
    restart_s: list[tuple[float, float]] = field(default_factory=list)
    new_size_s: list[tuple[float, float]] = field(default_factory=list)
    """These two are of the sampler's node, with one step."""
    jobs: int = 0
    compiled_share: float = 0.0
    error: float = 0.0
    keeps_bits: bool = False

    def rows(self) -> list[tuple[str, str]]:
        behind = [number for number, (plain, kiln) in enumerate(self.cpu_s, 1) if kiln >= plain]
        ahead = "never" if len(self.cpu_s) in behind else f"picture {max(behind, default=0) + 1}"
        return [
            ("CPU time, with the worker's", _pair(*self.cpu_s[-1])),
            ("Ahead in CPU time from", ahead),
            ("Time in prompts", _pair(*map(sum, zip(*self.prompt_s, strict=True)))),
            ("The prompt that gained least", f"{min(plain / kiln for plain, kiln in self.prompt_s):.2f}×"),
            ("Jobs", str(self.jobs)),
            ("Calls that ran compiled", f"{self.compiled_share:.0%}"),
            ("Largest error", f"{self.error:.0e}"),
            ("One step, first after a restart", _ratios(self.restart_s)),
            ("One step at each of five new sizes", _ratios(self.new_size_s)),
            ("The same bits after a restart", "yes" if self.keeps_bits else "no"),
        ]


def _pair(plain: float, kiln: float) -> str:
    return f"{kiln:.0f} s against {plain:.0f} s, {plain / kiln:.2f}×"


def _ratios(pairs: list[tuple[float, float]]) -> str:
    ratios = [plain / kiln for plain, kiln in pairs]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def _pixels(size: float, shape: tuple[float, float]) -> tuple[int, int]:
    return 8 * round(size * shape[0] / 8), 8 * round(size * shape[1] / 8)


def _prompts(size: int, steps: int) -> Iterator[Graph]:
    for number, shape in zip(range(PROMPTS), itertools.cycle(_SHAPES)):
        loras = [lora(MODEL, 0.5 + number / PROMPTS, seed) for seed in range(number // 4 % 3)]
        graph = workflow(MODEL, size=_pixels(size, shape), steps=steps, seed=number, before=loras)
        latent = graph["main"]["inputs"]["samples"]
        if number % 10 == 6:
            larger = add_node(
                graph, "larger", "LatentUpscaleBy", samples=latent, upscale_method="bilinear", scale_by=_HIRES
            )
            second = {**graph["main_sampler"]["inputs"], "latent_image": larger, "steps": max(1, steps // 2)}
            latent = add_node(graph, "hires", "KSampler", **{**second, "denoise": 0.5})
        if number % 5 == 0:
            vae = add_node(graph, "vae", "VAELoader", vae_name=SeededFile("vae", MODEL).name)
            pictures = add_node(graph, "decode", "VAEDecode", vae=vae, samples=latent)
            latent = add_node(graph, "pixels", "HarnessAsLatent", value=pictures)
        graph["main"]["inputs"]["samples"] = latent
        yield graph


def _cpu_seconds(server: ComfyServer) -> float:
    """A process that has ended counts with its parent."""
    root, total = psutil.Process(server.pid), 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def _start(stack: ExitStack, folder: Path) -> list[ComfyServer]:
    flags, env = ["--use-pytorch-cross-attention"], {"KILN_APPLY": "everywhere"}
    return [
        stack.enter_context(
            ComfyServer(folder / name, flags=flags, env=env, kiln=name == "kiln", extra_packs=NODE_PACKS)
        )
        for name in ("plain", "kiln")
    ]


def _in_turns(servers: list[ComfyServer], graph: Graph, part: str) -> tuple[list[Result], tuple[float, float]]:
    results, seconds = [], []
    for server in servers:
        results.append(server.wait(prompt := server.queue(graph), timeout=None).checked())
        seconds.append(server.get(f"/benchmark/seconds/{prompt}")[part])
    print(f"  {part}: {seconds[0]:.2f} s, with Kiln {seconds[1]:.2f} s", flush=True)
    return results, (seconds[0], seconds[1])


def measure_evening(size: int, steps: int, kept: Path | None) -> Evening:
    evening, one_step = Evening(size, steps), workflow(MODEL, size=size, steps=1)
    with tempfile.TemporaryDirectory(prefix="kiln-benchmark-") as scratch:
        folder = kept.resolve() / "evening" if kept else Path(scratch)
        with ExitStack() as stack:
            servers = _start(stack, folder)
            _render_prompts(servers, evening)
            bits = servers[1].render(one_step).latent
        for _ in range(_RESTARTS):
            with ExitStack() as stack:
                results, seconds = _in_turns(_start(stack, folder), one_step, "run")
                evening.restart_s.append(seconds)
        evening.keeps_bits = np.array_equal(results[1].latent, bits)
        with ExitStack() as stack:
            _in_turns(servers := _start(stack, folder), one_step, "run")
            for shape in _NEW_SHAPES:
                graph = workflow(MODEL, size=_pixels(size, shape), steps=1)
                evening.new_size_s.append(_in_turns(servers, graph, "run")[1])
    return evening


def _render_prompts(servers: list[ComfyServer], evening: Evening) -> None:
    plain, kiln = servers
    at_start = list(map(_cpu_seconds, servers))

    def cpu_s() -> tuple[float, float]:
        return _cpu_seconds(plain) - at_start[0], _cpu_seconds(kiln) - at_start[1]

    for graph in _prompts(evening.size, evening.steps):
        results, seconds = _in_turns(servers, graph, "prompt")
        evening.prompt_s.append(seconds)
        evening.cpu_s.append(cpu_s())
        evening.error = max(evening.error, error_of(results[1].latent, results[0].latent))
    while any(job["state"] in ("queued", "running") for job in kiln.status()["jobs"]):
        time.sleep(1)
    evening.cpu_s[-1], status = cpu_s(), kiln.status()
    evening.jobs, evening.compiled_share = len(status["jobs"]), compiled_share(status)
    if not evening.compiled_share:
        raise RenderError("No compiled code ran.")
