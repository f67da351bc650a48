"""Runs the doctor for a server: on a thread of its own, and one run at a time."""

import threading
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ... import backends
from ..builds.reproducer import versions
from ..settings import Settings
from .doctor import Finding, examine, verdict


class DoctorRun:
    def __init__(self) -> None:
        self._running = threading.Lock()
        self._findings: list[Finding] = []
        self._verdict = ""

    def start(self, settings: Settings, temp: Path, device: torch.device, alone: AbstractContextManager[None]) -> bool:
        """False if a run is under way. Within `alone`, the build queue has no worker."""
        if not self._running.acquire(blocking=False):
            return False
        self._findings, self._verdict = [], ""
        threading.Thread(
            target=self._run, args=(settings, temp, device, alone), name="kiln-doctor", daemon=True
        ).start()
        return True

    def status(self) -> dict[str, Any]:
        """The findings so far, or those of the last run."""
        # Read first, so that a run never looks finished without its last finding.
        is_running = self._running.locked()
        findings = list(map(asdict, self._findings))
        return {"running": is_running, "versions": versions(), "backends": findings, "verdict": self._verdict}

    def _run(self, settings: Settings, temp: Path, device: torch.device, alone: AbstractContextManager[None]) -> None:
        try:
            with alone:
                for name in backends.NAMES:
                    self._findings.append(examine(settings, temp, device, name))
            self._verdict = verdict(device, self._findings)
        finally:
            self._running.release()


doctor_run = DoctorRun()
