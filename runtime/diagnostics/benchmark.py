"""Times the user's own model in eager and with each backend, for the benchmark node."""

import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import comfy.sample
import torch

from ... import backends
from ...contract.clock import synchronised_clock
from .. import host
from ..attach.model import wrap_model
from ..engine import engine
from ..options import PRECISIONS, NodeOptions, Options

EAGER = "eager"
_SECONDS_PER_RUN = 2.0
_MOST_STEPS = 20
_STEPS_TO_SETTLE = 6
"""Where steps are short, Kiln writes one down, compares it and records it before they are steady."""
_CANCELLED = "the builds were cancelled"


@dataclass
class Contender:
    name: str
    patcher: Any
    rounds: list[float] = field(default_factory=list)
    """The median steady step of each round."""
    build_s: float = 0.0
    share: float = 0.0
    error: float = 0.0
    absent: str = ""
    """Why it was not timed."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    def speeds(self, eager: "Contender") -> list[float]:
        """Against eager in the same round, the lowest first."""
        return sorted(theirs / own for theirs, own in zip(eager.rounds, self.rounds, strict=True))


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
    eager, address, is_stopped = Contender(EAGER, plain), node_id and host.address_of(node_id), False

    def built(name: str, backend: str, chosen: Options | None) -> Contender:
        nonlocal is_stopped
        node = NodeOptions(backend, "wait", options=chosen, node_id=node_id, needs_final_code=True)
        contender = Contender(name, wrap_model(plain, node))
        if not is_stopped:
            has_run = _build(contender, backend, positive, latent, cfg)
            is_stopped = has_run and engine().queue.board.is_stopped(address)
        if is_stopped:
            contender.absent = _CANCELLED
        return contender

    others = [built(name, name, options) for name in backends.NAMES]
    if every_precision and (backend := next((each.name for each in others if not each.absent), None)):
        usual = options or Options()
        lowered = (replace(usual, precision=precision) for precision in PRECISIONS if precision != usual.precision)
        others += [built(f"{backend}, {each.precision}", backend, each) for each in lowered]
    _take_turns([eager, *(each for each in others if not each.absent)], partial(_sample, positive, latent, cfg))
    return [eager, *others]


def _take_turns(contenders: list[Contender], sample: Callable[[Contender, int], tuple[torch.Tensor, float]]) -> None:
    """The first is eager. Short steps get more of them in a round, and more rounds."""
    timed_steps = min(_MOST_STEPS, int(_SECONDS_PER_RUN / sample(contenders[0], 2)[1]))
    steps, rounds = (_STEPS_TO_SETTLE + timed_steps, 5) if timed_steps > 1 else (2, 3)
    for _ in range(rounds):
        results = [sample(contender, steps) for contender in contenders]
        for contender, (actual, seconds) in zip(contenders, results, strict=True):
            contender.rounds.append(seconds)
            contender.error = float((actual - results[0][0]).norm() / results[0][0].norm())


def _build(contender: Contender, backend: str, positive: Any, latent: torch.Tensor, cfg: float) -> bool:
    """Tells whether it came to a run."""
    if engine().settings.mode == "off":
        contender.absent = "the setting mode is off"
        return False
    try:
        backends.backend(backend).recipes(contender.patcher.load_device)
    except backends.UnsupportedError as error:
        contender.absent = str(error)
        return False
    _sample(positive, latent, cfg, contender, steps=1)
    rows = engine().journal.runs[-1].rows
    compiled = sum(row.compiled_calls for row in rows)
    if not compiled:
        contender.absent = next((row.reason for row in rows if row.reason), "the model has no region to compile")
        return True
    contender.share = compiled / (compiled + sum(row.eager_calls for row in rows))
    contender.build_s = sum(dict(row.build for row in rows if row.build).values())
    return True


def _sample(
    positive: Any, latent: torch.Tensor, cfg: float, contender: Contender, steps: int
) -> tuple[torch.Tensor, float]:
    """Gives the result and the median steady step. The first step holds the sampler's start, and is never timed."""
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
    steady_since = 0 if contender.name == EAGER else engine().journal.runs[-1].steady_since
    spans = list(itertools.pairwise(ends))
    steady = [span for span in spans if span[0] >= steady_since] or spans
    return result.float(), statistics.median([end - start for start, end in steady] or [math.nan])


def as_table(contenders: list[Contender], steps_per_picture: int) -> str:
    eager, *others = contenders
    rows = [
        ["Backend", "s/step", "Speed", "Spread", "Compiled", "Error", "Build", "Break-even"],
        [EAGER, f"{eager.seconds:.3g}", "1.00×", "", "", "", "", ""],
        *(_cells(row, eager, steps_per_picture) for row in others if not row.absent),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    notes = [
        f"Spread is from the worst to the best of {len(eager.rounds)} rounds, each against eager in the same round.",
        f"Break-even is in pictures of {steps_per_picture} steps.",
    ]
    notes += [
        f"Noise hides whether {row.name} is faster than eager. Run it again while the machine does nothing else."
        for row in others
        if not row.absent and _is_unclear(row.speeds(eager))
    ]
    notes += [f"{row.name} was not timed: {row.absent}" for row in others if row.absent]
    return "\n".join([*lines, "", *notes])


def _is_unclear(speeds: list[float]) -> bool:
    return speeds[0] < 1 < speeds[-1]


def _cells(row: Contender, eager: Contender, steps_per_picture: int) -> list[str]:
    speed = statistics.median(speeds := row.speeds(eager))
    saved_s = eager.seconds * (1 - 1 / speed) * steps_per_picture
    break_even = str(math.ceil(row.build_s / saved_s)) if saved_s > 0 else "never"
    return [
        row.name,
        f"{row.seconds:.3g}",
        f"{speed:.2f}×",
        f"{speeds[0]:.2f} to {speeds[-1]:.2f}",
        f"{row.share:.0%}",
        f"{row.error:.1e}",
        f"{row.build_s:.0f} s",
        "unclear" if _is_unclear(speeds) else break_even,
    ]
