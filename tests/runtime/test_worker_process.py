"""The server's end of a real worker."""

import pytest

from comfyui_kiln.runtime.builds import worker_process
from comfyui_kiln.runtime.builds.worker_process import WorkerProcess
from comfyui_kiln.watchdog import Limits

NO_COMFYUI = {"comfyui": None, "arguments": {}}
LIMITS = Limits(300, 8 << 30, 60)


def test_the_task_after_a_failed_hand_over_reaches_the_worker(tmp_path):
    with WorkerProcess(NO_COMFYUI, tmp_path) as worker:
        with pytest.raises(FileNotFoundError):
            worker.run({}, LIMITS, artifacts=[tmp_path / "evicted"])
        assert worker.run({}, LIMITS).cause == "KeyError: 'request'"


def test_a_worker_refuses_a_server_that_has_other_code(tmp_path, monkeypatch):
    monkeypatch.setattr(worker_process, "checkout_digest", lambda: "from before the update")
    with WorkerProcess(NO_COMFYUI, tmp_path) as worker:
        answer = worker.run({}, LIMITS)
    assert answer.kind == "unavailable"
    assert "Restart ComfyUI" in answer.cause
