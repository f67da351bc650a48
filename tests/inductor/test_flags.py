import pytest
import torch
from torch._inductor import config

from comfyui_kiln.backends.inductor.flags import Flags, parse_flags
from inductor.programs import build, export

pytestmark = pytest.mark.torch_internals


def parse(*flags):
    return parse_flags(flags, config.get_config_copy())


def test_values_are_typed_and_the_later_flag_counts():
    assert parse(
        "rewrite.linear=true",
        "rewrite.attention=true",
        "rewrite.linear=false",
        "config.cpp.simdlen=256",
        "max_autotune = True",
        "cpp.enable_floating_point_contract_flag=fast",
    ) == Flags(
        ["attention"], {"cpp.simdlen": 256, "max_autotune": True, "cpp.enable_floating_point_contract_flag": "fast"}
    )


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("-O3", "KEY=VALUE"),
        ("max_autotun=true", "did you mean max_autotune"),
        ("rewrite.liner=false", "did you mean rewrite.linear"),
        ("max_autotune=yes", "true or false"),
        ("max_fusion_size=many", "a number"),
    ],
)
def test_a_bad_flag_is_explained(flag, message):
    with pytest.raises(ValueError, match=message):
        parse(flag)


def test_a_flag_reaches_inductor_for_one_build_only(tmp_path):
    inputs = [torch.randn(4, 4)]
    build(export(lambda x: [x @ x], inputs), inputs, "wrapper", tmp_path, ["size_asserts=false", "launch_plan=false"])
    source = (tmp_path / "wrapper.py").read_text()
    assert "assert_size_stride" not in source
    assert "planned(" not in source
    assert config.size_asserts
