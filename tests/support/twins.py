"""Renders a workflow beside its eager twin, and reads what Kiln did meanwhile."""

import re
import time
from dataclasses import dataclass

from harness import PLAIN, Result, job_failures, relative_error, workflow

TOLERANCE = 1e-3
SETTLE_TIMEOUT_S = 600


@dataclass
class Twins:
    result: Result
    compiles: int
    cache_hits: int
    comparisons: int
    compiled: int
    eager: int
    jobs: list

    @property
    def latent(self):
        return self.result.latent

    @property
    def eager_latent(self):
        return self.result.latents[PLAIN]

    @property
    def error(self):
        return relative_error(self.latent, self.eager_latent)

    @property
    def share(self):
        return self.compiled / (self.compiled + self.eager)

    @property
    def report(self):
        return self.result.history["outputs"]["report"]["text"][0]

    @property
    def failures(self):
        return [job["failure"] for job in self.jobs if job["state"] == "failed"]

    def assert_right_and_compiled(self, share=0.95):
        assert self.error < TOLERANCE
        assert self.share > share, self.report
        assert not job_failures({"jobs": self.jobs})
        return self


def twin_workflow(model="sd15", **settings):
    return workflow(model, **{"kiln": {}, "plain_branch": True, "report": True, **settings})


def render_twins(server, model="sd15", *, graph=None, checked=True, **settings):
    before = server.status()
    result = server.render(graph or twin_workflow(model, **settings))
    if checked:
        result.checked()
    after = server.status()
    return Twins(
        result,
        *(after[name] - before[name] for name in ("compiles", "cache_hits", "comparisons")),
        *(after["calls"][path] - before["calls"][path] for path in ("compiled", "eager")),
        [job for job in after["jobs"] if job["id"] not in {earlier["id"] for earlier in before["jobs"]}],
    )


def replayed(twins):
    """How many steps were replayed whole."""
    return int((re.search(r"(\d+) steps? replayed whole", twins.report) or [0, 0])[1])


def wait_for(condition, timeout=SETTLE_TIMEOUT_S):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def open_jobs(server):
    return [job for job in server.status()["jobs"] if job["state"] in ("queued", "running")]


def settle(server):
    wait_for(lambda: not open_jobs(server))


def node_texts(server):
    """What Kiln has shown on its nodes."""
    return [event["data"]["text"] for event in server.events() if event["type"] == "kiln.text"]
