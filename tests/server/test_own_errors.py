"""Each of Kiln's functions that a small run calls raises in turn, and the prompt still gives eager's picture."""

import itertools
from pathlib import Path

import pytest

from harness import ComfyServer, SeededFile, add_node, has_gpu, relative_error, workflow
from support.servers import FP32, NO_ROTATION
from support.twins import TOLERANCE

FAULT_NODES = Path(__file__).parents[1] / "support" / "fault_nodes.py"
SMALL = {"size": 32, "steps": 4, "cfg": 1.0}
WAYS_IN = {
    "runtime/shield.py": None,
    "nodes/compile.py": {"execute", "define_schema"},
    "nodes/report.py": {"execute", "define_schema"},
    "runtime/attach/attachment.py": {"intercepted"},
    "runtime/attach/model.py": {"sample", "apply"},
    "runtime/blocks/swap.py": {"__call__"},
    "runtime/host/torch_private.py": {"__torch_dispatch__", "ignore_compile_internals"},
}
"""The shield, and the functions by which other code enters it. Nothing can stand before them."""

_numbers = itertools.count()


def is_way_in(target):
    file, name, _ = target.split(":")
    return file in WAYS_IN and (WAYS_IN[file] is None or name in WAYS_IN[file])


def with_fault(graph, target="", number=0):
    """All that takes the loader's model runs anew."""
    graph = {name: {**node, "inputs": dict(node["inputs"])} for name, node in graph.items()}
    for node in graph.values():
        if node["inputs"].get("model") == ["loader", 0]:
            node["inputs"]["model"] = ["begin", 0]
    add_node(graph, "begin", "TestBeginFaults", model=["loader", 0], target=target, number=number or -next(_numbers))
    add_node(graph, "end", "TestEndFaults", value=["report", 1])
    return graph


def fail_each(server, graph, expected, calls, numbers, recover=lambda: None):
    """Gives the targets that no fault reached, and fails with all faults that did harm."""
    harmful, missed = [], []
    for target, count in calls.items():
        for number in () if is_way_in(target) else dict.fromkeys(numbers(count)):
            result = server.render(with_fault(graph, target, number))
            seen = server.get("/test/faults")
            if not seen["has_raised"]:
                # An earlier fault may have taken the run off the path that calls this function.
                recover()
                server.render(with_fault(graph))
                result = server.render(with_fault(graph, target, number))
                seen = server.get("/test/faults")
            if not seen["has_raised"]:
                missed.append(target)
            if result.error or relative_error(result.latent, expected) > TOLERANCE:
                harmful.append((target, number, result.error or "a wrong picture"))
            elif len(seen["warnings"]) != seen["has_raised"]:
                harmful.append((target, number, seen["warnings"], result.history["outputs"]["report"]["text"]))
            if any("failed with" in warning for warning in seen["warnings"]):
                recover()
    assert not harmful, "\n".join(map(str, harmful))
    return missed


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ComfyServer(
        tmp_path_factory.mktemp("server"), flags=FP32, env=NO_ROTATION, extra_packs=[FAULT_NODES]
    ) as started:
        yield started


@pytest.mark.parametrize(
    "numbers",
    [
        pytest.param(lambda _: [1], id="first"),
        pytest.param(lambda n: [n // 2 + 1, n], id="later", marks=pytest.mark.slow),
    ],
)
def test_in_a_compiled_run(server, numbers):
    def forgive_artifacts():
        """An error within an artifact's program is held against it, and `retry` alone would have it built anew."""
        for note in (server.folder / "user" / "__kiln").glob("*/notes/*/*.json"):
            if "InjectedError" in note.read_text(encoding="utf-8"):
                note.unlink()
        server.post("/kiln/retry")

    graph, expected = workflow("wan", kiln={}, report=True, **SMALL), server.render(workflow("wan", **SMALL)).latent
    for _ in range(3):
        report = server.render(with_fault(graph)).checked().history["outputs"]["report"]["text"][0]
    assert "compiled with inductor" in report and "replayed whole" in report
    calls = server.get("/test/faults")["calls"]
    targets = [target for target in calls if not is_way_in(target)]
    missed = fail_each(server, graph, expected, calls, numbers, forgive_artifacts)
    print(f"{len(targets)} functions; not reached: {missed}")
    # A few are called only when enough time has passed. On a card, more are not called in every run.
    assert len(targets) > 300 and len(missed) < (15 if has_gpu() else 5)

    target = next(name for name in calls if name.startswith("runtime/blocks/call.py:__init__"))
    report = server.render(with_fault(graph, target, 1)).history["outputs"]["report"]["text"][0]
    assert "InjectedError" in report and "stands aside" in report
    strict = workflow("wan", kiln={"on_failure": "error"}, report=True, **SMALL)
    # With the same number, ComfyUI would take the node that arms the fault from its cache.
    assert "InjectedError" in server.render(with_fault(strict, target, 2)).error


@pytest.mark.slow
def test_under_the_switch_while_nothing_is_built(tmp_path):
    def with_vae(graph):
        vae = add_node(graph, "vae", "VAELoader", vae_name=SeededFile("vae", "sd15").name)
        pictures = add_node(graph, "decode", "VAEDecode", vae=vae, samples=["main_sampler", 0])
        graph["main"]["inputs"]["samples"] = add_node(graph, "pixels", "HarnessAsLatent", value=pictures)
        graph["report"]["inputs"]["value"] = ["pixels", 0]
        return graph

    graph = with_vae(workflow("sd15", report=True, controlnet=1.0, size=32, steps=2))
    with ComfyServer(tmp_path, flags=FP32, extra_packs=[FAULT_NODES]) as server:
        expected = server.render(graph).latent
        # No background build starts while the worker is kept.
        server.post("/harness/keep_worker")
        server.post("/kiln/apply/everywhere")
        widgets = {"backend": "auto", "mode": "background", "on_failure": "fallback"}
        control = add_node(graph, "kiln", "KilnCompileControlNet", control_net=["controlnet", 0], **widgets)
        graph["controlled"]["inputs"]["control_net"] = control
        for _ in range(2):
            report = server.render(with_fault(graph)).checked().history["outputs"]["report"]["text"][0]
        assert all(name in report for name in ("UNetModel", "ControlNet", "Autoencoder", "being built"))
        calls = server.get("/test/faults")["calls"]
        missed = fail_each(server, graph, expected, calls, lambda _: [1])
        print(f"{len(calls)} functions; not reached: {missed}")
        assert len(calls) > 150 and len(missed) < 0.1 * len(calls)
