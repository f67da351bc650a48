"""What a render gave, and how far two renders are apart."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .graphs import MAIN, sampler_id


class RenderError(RuntimeError):
    """A prompt ended without the output that was asked for."""


@dataclass(frozen=True)
class Result:
    history: dict[str, Any]
    # By the id of the SaveLatent node.
    latents: dict[str, NDArray[np.float32]]
    # By the id of the sampler node. A first step includes whatever came before it, such as loading the model.
    sampler_seconds: dict[str, list[float]]

    @property
    def error(self) -> str | None:
        """The failing node's class and its exception, "interrupted", or None after a success."""
        for event, details in self.history["status"]["messages"]:
            if event == "execution_error":
                return f"{details['node_type']}: {details['exception_type']}: {details['exception_message']}"
            if event == "execution_interrupted":
                return "interrupted"
        return None

    @property
    def latent(self) -> NDArray[np.float32]:
        """The main branch's final latent."""
        if MAIN not in self.latents:
            raise RenderError(self.error or f"No SaveLatent node has the id {MAIN!r}.")
        return self.latents[MAIN]

    @property
    def step_seconds(self) -> list[float]:
        """The main branch's steps."""
        return self.sampler_seconds.get(sampler_id(MAIN), [])

    def checked(self) -> "Result":
        if self.error:
            raise RenderError(self.error)
        return self


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The L2 norm of the difference, over that of `expected`."""
    first, second = np.asarray(actual, dtype=np.float64), np.asarray(expected, dtype=np.float64)
    if first.shape != second.shape:
        raise ValueError(f"The shapes differ: {first.shape} and {second.shape}.")
    return float(np.linalg.norm(first - second) / np.linalg.norm(second))


def compiled_share(after: dict[str, Any], before: dict[str, Any] | None = None) -> float:
    """The share of region calls that ran compiled between two readings of Kiln's status, or since the start."""
    earlier = before["calls"] if before else {"compiled": 0, "eager": 0}
    compiled, eager = (int(after["calls"][path] - earlier[path]) for path in ("compiled", "eager"))
    return compiled / (compiled + eager) if compiled else 0.0


_MOVES_TO_CARD = "Kiln builds it on the card instead."


def job_failures(status: dict[str, Any]) -> list[str]:
    """One line for each failed job in a reading of Kiln's status. A build that only moves to the card is none."""
    failed = (job for job in status["jobs"] if job["state"] == "failed" and job["failure"]["advice"] != _MOVES_TO_CARD)
    return [f"{job['region']}: {job['failure']['kind']}: {job['failure']['message']}" for job in failed]
