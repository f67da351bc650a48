"""Blocks of one kind share an artifact, and only the first is compared with eager. The kernels must guard the rest."""

from pathlib import Path

import pytest

from comfyui_kiln.backends.inductor.processor import this_processor
from harness import ComfyServer, has_gpu, relative_error
from support.twins import render_twins

WORKFLOW = {"model": "wan-slice", "size": 256, "frames": 1, "tokens": 32, "steps": 1, "cfg": 1.0}


@pytest.mark.slow
@pytest.mark.skipif(has_gpu() or not this_processor().is_x86, reason="Strassen's method runs on a CPU with AVX2")
def test_outliers_in_the_second_block_leave_the_picture_as_it_is_in_eager(tmp_path):
    pack = Path(__file__).with_name("outlier_pack.py")
    with ComfyServer(tmp_path, env={"ATEN_CPU_CAPABILITY": "avx2"}, extra_packs=[pack]) as server:
        plain = render_twins(server, **WORKFLOW).assert_right_and_compiled()
        twins = render_twins(server, **WORKFLOW, before=[("TestOutliers", {})]).assert_right_and_compiled()
    assert relative_error(twins.eager_latent, plain.eager_latent) > 1e-2
    assert twins.error < 1e-5
