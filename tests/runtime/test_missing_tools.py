"""Under `auto`, the node says what Inductor lacks, however the backend in its place fares."""

import pytest

from comfyui_kiln import backends
from comfyui_kiln.runtime.options import Options
from comfyui_kiln.runtime.planning.plan import Compiled
from runtime.test_planner import bench, fake_backend  # noqa: F401

COMMAND = "python -m pip install triton"


def change_inductor(monkeypatch, **methods):
    def backend(name):
        fake = fake_backend(name)
        vars(fake).update(methods if name == "inductor" else {})
        return fake

    monkeypatch.setattr(backends, "backend", backend)


@pytest.mark.parametrize("fate", ["is being built", "not faster", "went wrong", "is not asked for"])
def test_the_command_has_a_line_of_its_own(bench, monkeypatch, fate):  # noqa: F811
    change_inductor(monkeypatch, probe=lambda *_: [backends.Missing("Triton", COMMAND)])
    bench.speedups["iree"] = 0.5
    if fate == "went wrong":
        bench.fails["build"] = "compiler", "compile"
    backend = "inductor" if fate == "is not asked for" else "auto"
    if fate == "not faster":
        bench.plan(backend=backend, mode="wait").have_timed()
        bench.work()
    plan = bench.plan(backend=backend, mode="background" if fate == "is being built" else "wait")
    shown = plan.failure.explain() if plan.failure else f"{plan.reason}{plan.hint}."
    assert fate in shown or backend == "inductor"
    assert "lacks Triton" in shown
    assert shown.splitlines().count(COMMAND) == 1


def test_what_only_tuning_needs_stands_only_in_its_way(bench, monkeypatch):  # noqa: F811
    change_inductor(
        monkeypatch,
        recipes=lambda *_: [backends.Recipe("only", tuning=("tune",))],
        probe_tuning=lambda: [backends.Missing("a C compiler", "install gcc")],
    )
    assert isinstance(bench.plan(mode="wait"), Compiled)
    assert "install gcc" in bench.plan(mode="wait", options=Options(effort="high")).reason
