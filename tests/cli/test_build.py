import pytest
import torch

from cli.installs import Install
from harness import workflow
from locations import PACK_ROOT
from support.cubins import architecture_of

FLUX = {"DoubleStreamBlock", "SingleStreamBlock"}
UNET = {"ResBlock", "SpatialTransformer"}
DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


@pytest.mark.parametrize(
    ("model", "dtype", "target", "blocks", "sign"),
    [
        pytest.param("flux", "bf16", "gfx942", FLUX, b"-gfx942", marks=pytest.mark.slow),
        ("sd21", "fp16", "sm_86", UNET, b".target sm_86"),
        # SPIR-V's magic number.
        pytest.param("sd21", "fp16", "vulkan", UNET, b"\x03\x02\x23\x07", marks=pytest.mark.slow),
    ],
    ids=["flux-gfx942", "sd21-sm_86", "sd21-vulkan"],
)
@pytest.mark.slow
def test_a_model_is_built_for_a_card_that_is_not_here(tmp_path, model, dtype, target, blocks, sign):
    install = Install(tmp_path)
    graph = workflow(model, size=64, steps=1, kiln={"backend": "auto"})
    code, answer, progress = install.render("build", graph, "--target", target, "--dtype", dtype, "--backend", "iree")
    assert (code, answer["errors"], answer["calls"]["compiled"]) == (0, [], 0), progress
    keys = [entry["key"] for entry in install.entries()]
    assert blocks <= {key["region"] for key in keys}
    assert all(key["target"].endswith(target) and key["input types"].startswith(DTYPES[dtype]) for key in keys)
    modules = [path.read_bytes() for path in install.cache.rglob("*.vmfb")]
    assert len(modules) == len(keys) == answer["built"]
    assert all(sign in module for module in modules)


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is None, reason="this torch has no CUDA support")
@pytest.mark.parametrize(
    ("model", "options", "blocks"),
    [("flux", ["--dtype", "bf16", "--backend", "inductor"], FLUX), ("sd21", [], UNET)],
    ids=["flux", "sd21 with every backend"],
)
def test_inductor_gives_cubins_for_a_card_that_is_not_here(tmp_path, model, options, blocks):
    install = Install(tmp_path)
    graph = workflow(model, size=64, steps=1, kiln={"backend": "auto"})
    code, answer, progress = install.render("build", graph, "--target", "sm_89", *options)
    assert (code, answer["errors"], answer["calls"]["compiled"]) == (0, [], 0), progress
    assert "failed" not in progress
    keys = [entry["key"] for entry in install.entries()]
    assert blocks <= {key["region"] for key in keys if key.get("gpu") == "sm_89"}
    assert {key["backend"] for key in keys} == ({"inductor"} if options else {"inductor", "iree"})
    assert len(keys) == answer["built"]
    cubins = list(install.cache.rglob("*.cubin"))
    assert len({path.parent for path in cubins}) >= len(blocks)
    assert all(architecture_of(path.read_bytes()) == "sm_89" for path in cubins)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--target", "rtx4090"], "such as sm_86"),
        (["--target", "gfx942", "--backend", "inductor"], "Its targets are sm_75"),
    ],
)
def test_a_target_that_cannot_be_had_is_refused_before_comfyui_starts(kiln, options, cause):
    code, progress, complaint = kiln("build", PACK_ROOT / "workflows" / "api" / "kiln_flux.json", *options)
    assert (code, progress) == (2, "") and cause in complaint
