"""One card: its settings, the Python that sees it, and what its processes have done."""

import inspect
import os
import pickle
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .build import BUILDS, SOURCES, driver_library, values_library
from .state import Counts, Process, State, map_state

MB = 1 << 20
# The environment that selects each of torch's allocators. ComfyUI chooses for itself.
ALLOCATORS = {name: {"PYTORCH_CUDA_ALLOC_CONF": f"backend:{name}"} for name in ("native", "cudaMallocAsync")}
_BUDGET_POLL_S = 2.5


@dataclass(frozen=True)
class Durations:
    """How long the device takes, on its virtual clock. By default it takes no time."""

    # Each aten or Triton kernel, attention included, and each copy within the card.
    kernel_us: float = 0
    # Each call of cuBLAS or cuDNN.
    library_us: float = 0
    link_gb_per_s: float = float("inf")


INSTANT = Durations()


class MockCard:
    """A new card, with its files in `folder`. With `values=False` kernels do nothing, and comparisons prove nothing."""

    def __init__(
        self, folder: Path, *, size_mb: int = 12282, values: bool = True, durations: Durations = INSTANT
    ) -> None:
        self.folder = folder.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in ("state", "violations"):
            (self.folder / name).unlink(missing_ok=True)
        self._state: State = map_state(self.folder / "state")
        self._state.total_bytes = size_mb * MB
        self._state.has_values = values
        self.set_durations(durations)
        # A command that runs this Python on the card, with all that it starts.
        self.python = [str(self._write_launcher())]

    def set_durations(self, durations: Durations) -> None:
        """Applies to later launches and captures. A graph keeps the durations of its capture."""
        self._state.kernel_seconds = durations.kernel_us / 1e6
        self._state.library_seconds = durations.library_us / 1e6
        self._state.link_seconds_per_byte = 1 / (durations.link_gb_per_s * 1e9)

    def occupy(self, megabytes: int) -> None:
        """From now on another program holds this much of the card."""
        self._state.foreign_bytes = megabytes * MB

    def leave_free(self, megabytes: int) -> None:
        """Occupies all the rest, and waits for dynamic VRAM, which looks only every two seconds."""
        self._state.foreign_bytes = self._state.total_bytes - self.used_bytes() - megabytes * MB
        time.sleep(_BUDGET_POLL_S)

    def counts(self, pid: int | None = None) -> Counts:
        """The counts of one process, or of all that have used the card."""
        return Counts(*map(sum, zip(*(process.counts for process in self._processes(pid)), strict=True)))

    def used_bytes(self, pid: int | None = None) -> int:
        """What one process holds, or all of them. Each has a context of 200 MB."""
        return sum(process.used_bytes for process in self._processes(pid) if _is_alive(process))

    def graph_pool_bytes(self, pid: int | None = None) -> int:
        """The part of `used_bytes` that cudaMallocAsync keeps for graphs until it is trimmed."""
        return sum(process.graph_pool_bytes for process in self._processes(pid) if _is_alive(process))

    def violations(self) -> list[str]:
        """Each rule that any process broke. That process's stderr has the stack."""
        path = self.folder / "violations"
        return path.read_text(encoding="utf-8").splitlines() if path.exists() else []

    def call(self, function: Callable[..., Any], *arguments: Any, env: Mapping[str, str] | None = None) -> Any:
        """Calls a module's top-level function in a new process on the card, and gives its result.

        Arguments and the result are pickled. A card that is passed is the same card there.
        """
        request, answer = self.folder / "call.pickle", self.folder / "answer.pickle"
        answer.unlink(missing_ok=True)
        with request.open("wb") as file:
            pickle.dump((sys.path, inspect.getfile(function), function.__name__), file)
            pickle.dump(arguments, file)
        command = [*self.python, "-m", "on_mock_card.call", str(request), str(answer)]
        done = subprocess.run(
            command, cwd=self.folder, env={**os.environ, **(env or {})}, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{function.__name__} ended with code {done.returncode}:\n{done.stdout}{done.stderr}")
        return pickle.loads(answer.read_bytes())

    def __getstate__(self) -> tuple[Path, list[str]]:
        return self.folder, self.python

    def __setstate__(self, pickled: tuple[Path, list[str]]) -> None:
        self.folder, self.python = pickled
        self._state = map_state(self.folder / "state")

    def _processes(self, pid: int | None) -> list[Process]:
        return [process for process in self._state.processes[: self._state.process_count] if pid in (None, process.pid)]

    def _write_launcher(self) -> Path:
        driver = driver_library()
        variables = {
            "MOCK_CARD": self.folder,
            "MOCK_CARD_VALUES_LIBRARY": values_library(),
            # All cards share it, since one runs the artifacts that another built.
            "MOCK_CARD_TRITON_IR": BUILDS / "triton-ir",
            "LD_PRELOAD": driver,
            "TRITON_LIBCUDA_PATH": driver.parent,
            # Other threads would compute values without the dispatcher state that hides them.
            "OMP_NUM_THREADS": 1,
            "TORCHINDUCTOR_COMPILE_THREADS": 1,
        }
        # A cubin from a cache that the mock did not see being filled would have no IR.
        caches = {"TRITON_CACHE_DIR": BUILDS / "triton", "TORCHINDUCTOR_CACHE_DIR": BUILDS / "inductor"}
        lines = [
            "#!/bin/sh",
            *(f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()),
            *(f"export {name}=${{{name}:-{shlex.quote(str(folder))}}}" for name, folder in caches.items()),
            f'export PYTHONPATH={shlex.quote(str(SOURCES / "startup"))}"${{PYTHONPATH:+:$PYTHONPATH}}"',
            f'exec {shlex.quote(sys.executable)} "$@"',
        ]
        launcher = self.folder / "python"
        launcher.write_text("\n".join(lines) + "\n", encoding="utf-8")
        launcher.chmod(0o755)
        return launcher


def _is_alive(process: Process) -> bool:
    return Path("/proc", str(process.pid)).exists()
