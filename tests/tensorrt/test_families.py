"""In a real server, TensorRT for RTX builds the heavy blocks of the models that people run. No engine is run."""

import pytest

from comfyui_kiln.backends.tensorrt.packages import is_rtx
from harness.engines import DTYPES, build_row, building_server
from harness.families import LEAST_FLOP_SHARE, FamilyMissingError

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not is_rtx(), reason="needs TensorRT for RTX")]

MODELS = ("SD 1.5", "SDXL", "Flux", "Z-Image", "Qwen-Image", "Wan", "Wan i2v", "LTX-2", "MiniMax H3", "HiDream")


@pytest.fixture(scope="module", params=DTYPES)
def dtype(request):
    return request.param


@pytest.fixture(scope="module")
def server(tmp_path_factory, dtype):
    with building_server(tmp_path_factory.mktemp("server"), dtype) as started:
        started.post("/harness/keep_worker")
        yield started


@pytest.mark.parametrize("row", [*MODELS, "SD VAE", "Wan VAE", "ESRGAN", "SwinIR"])
def test_the_first_recipe_builds_nearly_all_of_the_work(server, dtype, row):
    try:
        built = build_row(server, row, dtype)
    except FamilyMissingError as reason:
        pytest.skip(str(reason))
    print(f"{row} in {dtype}: {built.flop_share:.2%}")
    assert built.failures == []
    assert built.flop_share >= LEAST_FLOP_SHARE, built.report
