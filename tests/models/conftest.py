from pathlib import Path

import pytest

from harness import ComfyServer

# A GPU would otherwise compute in half precision, and the tolerances are those of fp32.
FLAGS = ["--force-fp32", "--fp32-vae"]


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    packs = [path for path in sorted(Path(__file__).with_name("packs").iterdir()) if path.suffix in (".py", ".pack")]
    with ComfyServer(tmp_path_factory.mktemp("server"), flags=FLAGS, extra_packs=packs) as started:
        started.post("/harness/keep_worker")
        yield started


@pytest.fixture(params=["inductor", pytest.param("iree", marks=pytest.mark.slow)])
def backend(request):
    return request.param
