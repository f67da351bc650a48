"""What Kiln learns from iree-compile when it works, fails, crashes or hangs."""

import shlex
import subprocess
import sys

import psutil
import pytest
import torch

from comfyui_kiln.backends.iree.passes import PassTracker
from comfyui_kiln.worker.errors import describe


def layer(x, weight):
    return (torch.nn.functional.linear(torch.nn.functional.layer_norm(x, x.shape[-1:]), weight),)


def inputs():
    return [torch.randn(64, 1280), torch.randn(32, 1280)]


def event(thread, name=None):
    head = (
        f'{{"name": "pass-execution", "cat": "PERF", "ph": "{"B" if name else "E"}", "pid": 0, "tid": {thread}, "ts": 1'
    )
    tail = f', "args": {{"desc": "`pass-execution` running `{name}` on Operation `func.func`"}}' if name else ""
    return f",\n{head}{tail}}}".encode()


@pytest.mark.parametrize("chunk", [1, 7, 10_000])
def test_the_stuck_pass_is_named_after_other_threads_finish(chunk):
    trace = b"".join(
        [event(1, "Outer"), event(1, "mlir::detail::OpToOpPassAdaptor"), event(2, "Stuck"), event(3, "Quick"), event(3)]
    )
    passes = PassTracker()
    for start in range(0, len(trace), chunk):
        passes.feed(trace[start : start + chunk])
    assert (passes.running, passes.is_parallel) == ("Stuck", True)
    passes.feed(event(2))
    assert (passes.running, passes.is_parallel) == ("Outer", False)


@pytest.mark.skipif(sys.platform == "win32", reason="parses a POSIX command line")
def test_passes_are_reported_and_the_printed_command_repeats_the_build(attempt, capsys):
    module = attempt.folder / attempt.build(layer, inputs())["module"]
    assert any(stage.startswith("compile: ") and stage.endswith("Pass") for stage in attempt.stages)
    module.unlink()
    subprocess.run(shlex.split(capsys.readouterr().out), check=True)
    assert module.stat().st_size


@pytest.mark.parametrize(
    ("flag", "cause", "stage"),
    [
        ("--iree-no-such-flag", "Unknown command line argument '--iree-no-such-flag'", "compile"),
        ("--iree-preprocessing-pass-pipeline=builtin.module(util.func(no-such-pass))", "no-such-pass", "compile"),
        (
            "--iree-llvmcpu-stack-allocation-limit=16",
            "exceeded stack allocation limit",
            "compile: LLVMCPUCheckIRBeforeLLVMConversionPass",
        ),
    ],
)
def test_a_refusal_gives_the_compilers_own_line(attempt, flag, cause, stage):
    with pytest.raises(Exception, match="error:") as raised:
        attempt.build(layer, inputs(), flags=[flag])
    failure = describe(raised.value)
    assert failure["kind"] == "compiler"
    assert cause in failure["detail"]
    assert attempt.stages[-1] == stage


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_a_crash_keeps_its_status_and_names_a_pass(attempt):
    stages = []

    def crash_the_compiler(stage):
        stages.append(stage)
        for child in psutil.Process().children():
            if str(attempt.folder / "graph.mlir") in child.cmdline():
                child.kill()

    with pytest.raises(subprocess.CalledProcessError) as raised:
        attempt.build(layer, inputs(), on_stage=crash_the_compiler)
    assert raised.value.returncode == -9
    assert stages[-1].startswith("compile: ") and stages[-1] != "compile: import"
