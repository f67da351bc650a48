from contextlib import ExitStack

import pytest

from comfyui_kiln.watchdog import Child, Limits
from watchdog.processes import ENVIRONMENT, PATIENCE_S, compiler, survivors


@pytest.fixture
def limits():
    """Limits that only a hung test reaches, but for those that are named."""
    return lambda **tight: Limits(**{"deadline_s": PATIENCE_S, "memory_bytes": 2**32, "stall_s": PATIENCE_S, **tight})


@pytest.fixture
def start(tmp_path):
    """Starts the misbehaving compiler. Every test that uses it also checks that no process is left."""
    with ExitStack() as children:
        yield lambda *steps, **options: children.enter_context(
            Child(compiler(tmp_path, *steps), log_path=tmp_path / "log", env=ENVIRONMENT, **options)
        )
    assert survivors(tmp_path) == []


@pytest.fixture
def started(start, limits, tmp_path):
    """As `start`, but waits for the step `mark=ready`, so that a tight limit never races the start-up."""

    def start_and_wait(*steps, **options):
        child = start(*steps, **options)
        assert child.watch(limits(), until=(tmp_path / "ready").exists).kind == "done", child.log_text()
        return child

    return start_and_wait
