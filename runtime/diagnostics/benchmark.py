"""Times the user's own model in eager and with each backend, for the benchmark node."""

import itertools
import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.sample
import torch

from ... import backends
from ...contract.clock import synchronised_clock
from ..attach.model import wrap_model
from ..engine import engine
from ..options import PRECISIONS, NodeOptions, Options

EAGER = "eager"
_ROUNDS = 2


@dataclass
class Contender:
    name: str
    patcher: Any
    step_seconds: list[float] = field(default_factory=list)
    build_s: float = 0.0
    share: float = 0.0
    error: float = 0.0
    absent: str = ""
    """Why it was not timed."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.step_seconds)


def compare_backends(
    patcher: Any,
    positive: Any,
    latent: torch.Tensor,
    cfg: float,
    options: Options | None,
    node_id: str | None,
    every_precision: bool = False,
) -> list[Contender]:
    """Eager comes first. The contenders take turns, so that a change in the machine's load reaches them all."""
    plain = wrap_model(patcher, NodeOptions(mode="off"))
    latent = comfy.sample.fix_empty_latent_channels(plain, latent)
    eager = Contender(EAGER, plain)

    def built(name: str, backend: str, chosen: Options | None) -> Contender:
        node = NodeOptions(backend, "wait", options=chosen, node_id=node_id, needs_final_code=True)
        contender = Contender(name, wrap_model(plain, node))
        _build(contender, backend, positive, latent, cfg)
        return contender

    others = [built(name, name, options) for name in backends.NAMES]
    if every_precision and (backend := next((each.name for each in others if not each.absent), None)):
        usual = options or Options()
        lowered = (replace(usual, precision=precision) for precision in PRECISIONS if precision != usual.precision)
        others += [built(f"{backend}, {each.precision}", backend, each) for each in lowered]
    # A step on a GPU is short, and the first of a run includes the sampler's start.
    steps = 2 if patcher.load_device.type == "cpu" else 6
    for _ in range(_ROUNDS):
        expected = _sample(eager, positive, latent, cfg, steps).float()
        for contender in others:
            if not contender.absent:
                actual = _sample(contender, positive, latent, cfg, steps).float()
                contender.error = float((actual - expected).norm() / expected.norm())
    return [eager, *others]


def _build(contender: Contender, backend: str, positive: Any, latent: torch.Tensor, cfg: float) -> None:
    if engine().settings.mode == "off":
        contender.absent = "the setting mode is off"
        return
    try:
        backends.backend(backend).recipes(contender.patcher.load_device)
    except backends.UnsupportedError as error:
        contender.absent = str(error)
        return
    _sample(contender, positive, latent, cfg, steps=1)
    rows = engine().journal.runs[-1].rows
    compiled = sum(row.compiled_calls for row in rows)
    if not compiled:
        contender.absent = next((row.reason for row in rows if row.reason), "the model has no region to compile")
        return
    contender.share = compiled / (compiled + sum(row.eager_calls for row in rows))
    contender.build_s = sum(dict(row.build for row in rows if row.build).values())


def _sample(contender: Contender, positive: Any, latent: torch.Tensor, cfg: float, steps: int) -> torch.Tensor:
    ends: list[float] = []
    result: torch.Tensor = comfy.sample.sample(
        contender.patcher,
        comfy.sample.prepare_noise(latent, 0),
        steps,
        cfg,
        "euler",
        "simple",
        positive,
        positive,
        latent,
        callback=lambda *_: ends.append(synchronised_clock(contender.patcher.load_device)),
        disable_pbar=True,
        seed=0,
    )
    contender.step_seconds += [end - start for start, end in itertools.pairwise(ends)]
    return result


def as_table(contenders: list[Contender], steps_per_picture: int) -> str:
    eager, *others = contenders
    rows = [
        ["Backend", "s/step", "Speed", "Compiled", "Error", "Build", "Break-even"],
        [EAGER, f"{eager.seconds:.3g}", "1.00×", "", "", "", ""],
        *(_cells(row, eager, steps_per_picture) for row in others if not row.absent),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    notes = [f"Break-even is in pictures of {steps_per_picture} steps."]
    notes += [f"{row.name} was not timed: {row.absent}" for row in others if row.absent]
    return "\n".join([*lines, "", *notes])


def _cells(row: Contender, eager: Contender, steps_per_picture: int) -> list[str]:
    saved_s = (eager.seconds - row.seconds) * steps_per_picture
    return [
        row.name,
        f"{row.seconds:.3g}",
        f"{eager.seconds / row.seconds:.2f}×",
        f"{row.share:.0%}",
        f"{row.error:.1e}",
        f"{row.build_s:.0f} s",
        str(math.ceil(row.build_s / saved_s)) if saved_s > 0 else "never",
    ]
