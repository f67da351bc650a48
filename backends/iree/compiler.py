"""Runs iree-compile as a child process and reports the pass that it is in."""

import contextlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from iree.compiler.tools.binaries import find_tool

from .passes import PassTracker

_POLL_SECONDS = 0.1
_LINKER = "iree-lld.exe"
_LARGEST_TRACE_BYTES = 1 << 27
"""A pass that spins writes its trace without end."""
_LONGEST_OUTPUT_LINE = 1000
_MOST_OUTPUT_BYTES = 1 << 16


class CompilerError(Exception):
    """iree-compile refused the graph or a flag."""


class _Run(NamedTuple):
    status: int
    output: str
    passes: PassTracker

    @property
    def crashed(self) -> bool:
        return self.status not in (0, 1)


def compile_module(source: Path, module: Path, flags: Sequence[str], on_stage: Callable[[str], None]) -> None:
    command = [find_tool("iree-compile"), str(source), "-o", str(module), *flags]
    if os.name == "nt":
        # It starts its linker through cmd in the wrong code page, which breaks on any accent. So it gets no path.
        command.append(f"--iree-llvmcpu-embedded-linker-path={_LINKER}")
    run = _run(command, on_stage)
    if run.status and (run.passes.is_parallel if run.crashed else run.passes.used_threads):
        command.append("--mlir-disable-threading")  # only a single thread shows which pass failed
        run = _run(command, on_stage)
    if run.crashed:
        raise subprocess.CalledProcessError(run.status, command, run.output)
    # Given a pipeline that it cannot parse, the compiler says so and then succeeds without it.
    if run.status or any(line.startswith("ERROR:") for line in run.output.splitlines()):
        on_stage(f"compile: {run.passes.latest}" if run.status and run.passes.latest else "compile")
        output = run.output.replace(f"{source.parent}{os.sep}", "")
        # Complaints about the command line lack the word that marks every other error.
        raise CompilerError(output if "error:" in output else f"error: {output}")


def _run(command: list[str], on_stage: Callable[[str], None]) -> _Run:
    print(subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command), flush=True)
    passes = PassTracker()
    reported = None
    search_path = os.pathsep.join([os.path.dirname(command[0]), os.environ.get("PATH", "")])
    with tempfile.TemporaryDirectory(prefix="kiln-iree-", ignore_cleanup_errors=True) as scratch:
        trace_path, log_path = Path(scratch, "trace"), Path(scratch, "log")
        with trace_path.open("wb", buffering=0) as sink, trace_path.open("rb") as trace, log_path.open("w+b") as log:
            # --log-actions-to would be the plain choice, but it corrupts the heap when the compiler uses threads.
            process = subprocess.Popen(
                [*command, "--profile-actions-to=-"],
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=log,
                env={**os.environ, "PATH": search_path},
            )
            try:
                while process.returncode is None:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_SECONDS)
                    passes.feed(trace.read())
                    if trace.tell() > _LARGEST_TRACE_BYTES:
                        sink.seek(0)  # the compiler shares this position
                        sink.truncate(0)
                        trace.seek(0)
                    if passes.running not in (None, reported):
                        reported = passes.running
                        on_stage(f"compile: {reported}")
            finally:
                process.kill()
                process.wait()
            log.seek(0)
            lines = log.read(_MOST_OUTPUT_BYTES).decode(errors="replace").splitlines()
    kept = (line[:_LONGEST_OUTPUT_LINE] for line in lines if not line.startswith("ExecutionContext registered"))
    return _Run(process.returncode, "\n".join(kept), passes)
