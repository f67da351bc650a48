"""Plain TensorRT's build and both editions' runtime, which need a card. Only TensorRT itself is a stand-in."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from locations import PACK_ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="imports the Linux wheel")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rehearsal")


@pytest.fixture(scope="module")
def results(compiler_wheel, folder):
    path = os.pathsep.join(str(PACK_ROOT / name) for name in ("tests", "scripts"))
    environment = {**os.environ, "PYTHONPATH": path, "KILN_BACKEND_CACHE": str(folder / "shared")}
    command = [sys.executable, Path(__file__).with_name("rehearsal.py"), compiler_wheel, folder]
    subprocess.run(command, env={**environment, "CUDA_VISIBLE_DEVICES": ""}, check=True, timeout=600)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize(
    ("case", "tolerance", "shapes_taken"),
    [
        ("ResBlock, fused", 3e-3, 3),
        ("BasicTransformerBlock, fused", 1e-5, 3),
        ("SpatialTransformer, fused", 1e-5, 3),
        ("DoubleStreamBlock, fused", 3e-2, 3),
        ("masked attention, fused", 3e-3, 3),
        ("masked attention, decomposed", 3e-3, 1),
        ("masked attention, plain", 1e-5, 1),
    ],
)
def test_every_op_has_a_converter_and_new_weights_and_sizes_give_eagers_result(results, case, tolerance, shapes_taken):
    result = results[case]
    assert result["accepted"] == [True] * shapes_taken + [False] * (6 - shapes_taken)
    assert result["guarded"] == result["accepted"]
    assert max(result["errors"]) < tolerance


def test_flags_and_safe_defaults_reach_the_compilers_settings(results):
    expected = {
        "optimization_level": 5,
        "disable_tf32": False,
        "workspace_size": 2**30,
        "attn_bias_is_causal": False,
        "use_fp32_acc": True,
        "cache_built_engines": False,
        "reuse_cached_engines": False,
        "refit_identical_engine_weights": False,
    }
    assert expected.items() <= results["settings"].items()


def test_builds_share_their_timings(results, folder):
    (shared,) = (folder / "shared").glob("*.timings")
    assert shared.read_bytes().endswith(b"+" * 8)
    assert not Path(results["settings"]["timing_cache_path"]).is_relative_to(folder / "shared")


def test_the_engine_runs_between_the_callers_work(results):
    assert results["streams"] == ["engine waits for caller", "run on engine", "caller waits for engine"]


def test_a_misaligned_input_is_served_and_an_output_survives_the_next_call(results):
    assert results["outputs"] == [[2, 2, 2, 2], [2, 4, 6, 8]]


def test_only_the_trial_compiles_kernels_and_no_server_does_for_a_new_size_or_after_a_restart(results):
    assert results["compiled"] == [["compile for any size"], [], []]


def test_memory_planning_learns_of_scratch_beyond_the_limit(results):
    assert results["workspace"] == [2**30, 2**30 + 1]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("logged", "out of memory"),
        ("empty", "no engine"),
        ("no converter", "lgamma"),
        ("aliased", "write to its inputs"),
        ("dtype", "kiln_input_0 is float16 from [4] to [4], not float32"),
        ("format", "no contiguous tensor"),
        ("junk", "could not load"),
    ],
)
def test_a_failure_names_its_cause(results, fault, reason):
    assert reason in results[fault]
