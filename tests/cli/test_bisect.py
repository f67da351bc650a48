"""`kiln repro` and `kiln bisect`, on real failures of the real IREE compiler."""

import json
import re
import shlex
import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from iree.compiler.tools.binaries import find_tool

from cli.installs import Install
from comfyui_kiln.contract.values import encode
from comfyui_kiln.runtime.artifacts.history import Circumstances
from comfyui_kiln.runtime.builds.reproducer import RECORD, read_reproducer, write_reproducer
from comfyui_kiln.runtime.failure import Failure
from harness import workflow

# It breaks every matrix product, and nothing else.
BAD_PASS = "iree-preprocessing-pad-linalg-ops{pad-size=0}"
PIPELINE = "--iree-preprocessing-pass-pipeline=builtin.module({})"
FLAGS = ["--iree-opt-level=O1", PIPELINE.format(f"cse, util.func(canonicalize, {BAD_PASS})")]
FEWEST_FLAGS = [PIPELINE.format(f"util.func({BAD_PASS})")]
# The compiler applies it to its own result for ever.
ENDLESS_PATTERN = """
pdl.pattern : benefit(1) {
  %x = pdl.operand
  %type = pdl.type
  %old = pdl.operation "math.tanh"(%x : !pdl.value) -> (%type : !pdl.type)
  pdl.rewrite %old {
    %new = pdl.operation "math.tanh"(%x : !pdl.value) -> (%type : !pdl.type)
    pdl.replace %old with %new
  }
}
"""


def reproducer(parent, flags):
    """Of a linear layer between two activations."""

    def module(name, attributes=(), tensors=(), children=()):
        specs = {key: encode(value) for key, value in dict(attributes).items()}
        return {"class": ("torch.nn", name), "attributes": specs, "tensors": tensors, "children": children}

    linear = module("Linear", tensors=[("_parameters", "weight", True), ("_parameters", "bias", False)])
    request = {
        "region": "Sequential",
        "device": "cpu",
        "skeleton": module("Sequential", children=[("0", module("Tanh")), ("1", linear), ("2", module("Sigmoid"))]),
        "call": encode(((torch.empty(0),), {}), []),
        "inputs": [([250, 250], "float32")],
        "weights": [([250, 250], "float32")],
        "options": {},
        "opaque_attention": False,
    }
    build = {"backend": "iree", "recipe": "plain", "flags": flags, "target": None, "cut": None}
    facts = {"limits": asdict(Circumstances(600, 120, 0, True, "")), "hardware": {}, "comfyui": ""}
    failure = Failure("compiler", "iree", "Sequential", "compile", "")
    setup = {"comfyui": None, "arguments": {}}
    return write_reproducer(parent, failure, {"request": request, "dynamic": [[]], **build}, setup, facts, None, {})


def block(report, language):
    return re.search(f"```{language}\n(.*?)\n```", report, re.S)[1]


def heavy_operations(report):
    return set(re.findall(r"torch\.ops\.aten\.(\w+)", block(report, "python"))) - {"clone"}


def assert_report_stands_alone(report, folder):
    """Follow it as a maintainer of IREE would."""
    (folder / "graph.mlir").write_text(block(report, "mlir"))
    program, *arguments = shlex.split(block(report, "sh"))
    done = subprocess.run([find_tool(Path(program).stem), *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1 and block(report, "").partition("error: ")[2] in done.stderr
    assert "Traceback" not in report and "<scratch>" not in report and str(Path.home()) not in report


@pytest.mark.slow
def test_bisect_finds_the_flag_the_pass_and_the_operation(kiln, tmp_path):
    folder = reproducer(tmp_path / "cache" / "reproducers", FLAGS)
    code, answer, progress = kiln("bisect", folder.name, "--json")
    assert (code, json.loads(answer).get("flags")) == (0, FEWEST_FLAGS), progress
    report = (folder / "bug-report.md").read_text(encoding="utf-8")
    assert heavy_operations(report) == {"linear"}
    assert_report_stands_alone(report, tmp_path)


@pytest.mark.slow
def test_bisect_finds_what_makes_the_compiler_spin(kiln, tmp_path):
    (tmp_path / "endless.mlir").write_text(ENDLESS_PATTERN)
    endless = f"--iree-preprocessing-pdl-spec-filename={tmp_path / 'endless.mlir'}"
    folder = reproducer(tmp_path, [endless])
    code, answer, progress = kiln("bisect", folder, "--timeout", 20, "--json")
    assert code == 0, progress
    assert (json.loads(answer)["kind"], json.loads(answer)["flags"]) == ("timeout", [endless])
    report = (folder / "bug-report.md").read_text(encoding="utf-8")
    assert heavy_operations(report) == {"tanh"}
    assert "ApplyPDLPatterns" in report.partition("\n")[0]


def test_repro_fails_as_the_build_did(kiln, tmp_path):
    code, text, _ = kiln("repro", reproducer(tmp_path, FLAGS))
    assert code == 1 and re.search(r"Failed at the stage compile.*\(compiler\).*does not match", text)
    assert "not the recorded failure" not in text


@pytest.mark.slow
def test_a_failure_that_is_gone_is_said_to_be(kiln, tmp_path):
    folder = reproducer(tmp_path, [])
    code, text, _ = kiln("repro", folder)
    assert code == 0 and "It builds now" in text
    code, _, complaint = kiln("bisect", folder)
    assert code == 1 and "nothing to shrink" in complaint


@pytest.mark.slow
def test_the_owners_flags_are_bisected_from_the_reproducer_of_a_real_model(tmp_path):
    (tmp_path / "settings.json").write_text(json.dumps({"flags": {"iree": FLAGS[1:]}}))
    install = Install(tmp_path, {"KILN_SETTINGS": tmp_path / "settings.json"})
    code, _, progress = install.render("build", workflow("wan", size=64, kiln={}), "--target", "gfx942")
    assert code == 0, "the last recipe does without the owner's flags"
    folder = Path(re.search(r"Reproducer: (.*WanAttentionBlock.*)", progress)[1])
    answer = json.loads(install.kiln("bisect", folder, "--json").stdout)
    assert answer["flags"] == FEWEST_FLAGS
    report = Path(answer["report"]).read_text(encoding="utf-8")
    assert heavy_operations(report) == {"linear"}
    assert_report_stands_alone(report, tmp_path)


@pytest.mark.parametrize("command", ["repro", "bisect"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: record.update(format=2), "has format 2"),
        (lambda record: record.pop("limits"), '"limits" is missing'),
        (lambda record: record["limits"].update(timeout_s="long"), '"limits.timeout_s" cannot be "long"'),
        (lambda record: record["limits"].update(stall_s=float("nan")), "must be more than 0"),
        (lambda record: record["task"].update(flags=[3]), '"task.flags[0]" cannot be 3'),
        (lambda record: record["task"].update(request=[]), '"task.request" cannot be []'),
        (lambda record: record["task"].update(backend="xla"), "needs the backend xla"),
        (lambda record: record["task"].update(recipe="plane"), 'did you mean "plain"?'),
        (lambda record: record["task"]["request"].update(device="cuda:99"), "cuda:99 cannot be used here"),
    ],
)
def test_a_reproducer_that_cannot_run_here_is_bad_input_and_no_failure(kiln, tmp_path, command, change, cause):
    path = reproducer(tmp_path, FLAGS) / RECORD
    record = json.loads(path.read_bytes())
    change(record)
    path.write_text(json.dumps(record))
    code, _, complaint = kiln(command, path.parent)
    assert code == 2 and cause in complaint


def test_fields_that_the_reader_does_not_know_reach_the_worker(tmp_path):
    path = reproducer(tmp_path, FLAGS) / RECORD
    record = json.loads(path.read_bytes())
    record["task"]["precision"] = "int8"
    record["task"]["request"].update(later={"a": [1, "2", None]}, model_config=None, _private=1.5)
    path.write_text(json.dumps(record))
    assert read_reproducer(path) == record


def test_what_is_no_reproducer_is_named(kiln, tmp_path):
    (tmp_path / "download.zip").touch()
    for name, cause in (("absent", "There is no reproducer"), (".", "is not a reproducer"), ("download.zip", "Unpack")):
        code, _, complaint = kiln("repro", name)
        assert code == 2 and cause in complaint
