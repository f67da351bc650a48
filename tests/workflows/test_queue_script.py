import json
import os
import subprocess
import sys

import pytest

from harness import has_gpu
from locations import PACK_ROOT
from workflows.examples import FOLDER, node_id, seeded, write_seeded_files

pytestmark = pytest.mark.slow


def queue_workflow(server, path):
    command = [sys.executable, PACK_ROOT / "scripts" / "queue_workflow.py", path, "--server", server.url]
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8", "no_proxy": "*"}
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)


@pytest.fixture
def without_builds(tmp_path):
    """TensorRT cannot serve the CPU, or a machine that lacks it, so nothing is built."""

    def write(**widgets):
        graph = write_seeded_files(seeded("kiln_wan"))
        graph[node_id(graph, "KilnCompileModel")]["inputs"].update(backend="tensorrt", **widgets)
        path = tmp_path / "workflow.json"
        path.write_text(json.dumps(graph))
        return path

    if has_gpu():
        pytest.skip("TensorRT may work on this machine")
    return write


def test_it_prints_the_report(server, without_builds):
    done = queue_workflow(server, without_builds())
    assert done.returncode == 0, done.stderr
    assert "WanModel: 0 of " in done.stdout
    assert "backend = tensorrt" in done.stdout


def test_it_fails_with_the_error_of_a_node(server, without_builds):
    done = queue_workflow(server, without_builds(on_failure="error"))
    assert done.returncode == 1
    assert done.stderr.startswith("KSampler: Kiln: ")


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("kiln_sd15.json", "Export (API)"),
        ("api/kiln_sd15.json", "v1-5-pruned-emaonly-fp16.safetensors"),
        ("kiln_sd15.jpg", "cannot be read"),
    ],
)
def test_it_explains_a_workflow_that_cannot_run(server, file, words):
    done = queue_workflow(server, FOLDER / file)
    assert done.returncode == 1
    assert words in done.stderr
    assert "Traceback" not in done.stderr
