"""What works without TensorRT: reasons, install commands, flags and the timing cache."""

import os
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from comfyui_kiln.backends import UnsupportedError, kept_files
from comfyui_kiln.backends.tensorrt import backend, gpu, packages
from comfyui_kiln.backends.tensorrt.backend import BACKEND, RECIPES
from comfyui_kiln.backends.tensorrt.bindings import VARIES, require_same
from comfyui_kiln.backends.tensorrt.keywords import parse_flags
from comfyui_kiln.backends.tensorrt.timing_cache import private_timings
from comfyui_kiln.runtime.options import NodeOptions
from comfyui_kiln.runtime.settings import Settings
from comfyui_kiln.store import KEPT_FOLDER, Store
from comfyui_kiln.system.commands import pip_install

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
INSTALLED = {"torch": "2.14.1+cu130", "torch-tensorrt": "2.14.0", "tensorrt-cu13-bindings": "11.1.0.106"}
RTX_INSTALLED = {"torch-tensorrt": None, "torch-tensorrt-rtx": "2.14.0", "tensorrt-rtx-cu13-bindings": "1.6.1.120"}


@pytest.fixture
def card(monkeypatch):
    """Stands in for what torch says of a GPU."""
    found = types.SimpleNamespace(name="RTX 3090", major=8, minor=6, multi_processor_count=82, total_memory=24 * 2**30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for module in (backend, gpu):
        monkeypatch.setattr(module, "describe_card", lambda _: vars(found))
    monkeypatch.setattr(torch.version, "hip", None)
    return found


@pytest.fixture
def installed(monkeypatch):
    versions = dict(INSTALLED)
    monkeypatch.setattr(packages, "_version", versions.get)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return versions


def test_without_a_gpu_it_says_why_and_imports_no_compiler():
    with pytest.raises(UnsupportedError, match="needs an NVIDIA GPU, and this model runs on cpu"):
        BACKEND.recipes(CPU)
    assert (BACKEND.key_parts(CPU)["gpu"], BACKEND.workspace_bytes(CPU)) == ("none", 0)
    BACKEND.probe(CPU, "plain")
    assert "torch_tensorrt" not in sys.modules


@pytest.mark.usefixtures("comfyui")
def test_auto_leaves_it_out_and_its_name_chooses_it():
    from comfyui_kiln.runtime.planning.backend_config import backend_configs

    def considered(backend):
        return backend_configs(Settings(), NodeOptions(backend), CPU)

    assert [config.name for config in considered("auto")] == ["inductor", "iree"]
    assert [config.name for config in considered("tensorrt")] == ["tensorrt"]


def test_plain_tensorrt_builds_only_on_its_card(card, installed):
    assert not any(recipe.builds_without_card for recipe in BACKEND.recipes(CUDA))
    with pytest.raises(UnsupportedError, match="another machine"):
        BACKEND.recipes(CUDA, "sm_86")


def test_the_rtx_edition_builds_without_the_card_and_for_a_whole_architecture(card, installed):
    installed.update(RTX_INSTALLED)
    assert all(recipe.builds_without_card for recipe in (*BACKEND.recipes(CUDA), *BACKEND.recipes(CPU, "sm_86")))
    assert BACKEND.key_parts(CUDA) == BACKEND.key_parts(CPU, "sm_86") != BACKEND.key_parts(CPU, "sm_89")
    with pytest.raises(UnsupportedError, match="sm_89, sm_120, sm_121, and not for 'sm_90'"):
        BACKEND.recipes(CPU, "sm_90")
    card.name, card.major, card.minor = "H100", 9, 0
    with pytest.raises(UnsupportedError, match=r"does not serve the H100 .* plain TensorRT"):
        BACKEND.recipes(CUDA)


@pytest.mark.parametrize(("major", "minor", "package"), [(8, 9, "torch-tensorrt-rtx"), (9, 0, "torch-tensorrt")])
def test_the_edition_to_install_follows_the_card(card, installed, major, minor, package):
    card.major, card.minor = major, minor
    del installed["torch-tensorrt"]
    (missing,) = BACKEND.probe(CUDA, RECIPES[0].name)
    assert (missing.what, missing.fix) == (package, pip_install(f"{package}==2.14.*", "torch==2.14.1+cu130"))


def test_other_gpus_are_refused(card, monkeypatch):
    card.name, card.major, card.minor = "GTX 1080", 6, 1
    with pytest.raises(UnsupportedError, match="GTX 1080"):
        BACKEND.recipes(CUDA)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(UnsupportedError, match="torch sees none"):
        BACKEND.recipes(CUDA)


def test_the_ladder_ends_with_static_shapes_and_no_flags(card):
    *upper, last = BACKEND.recipes(CUDA)
    assert (last.flags, last.dynamic) == ((), False)
    assert not any(recipe.calls_back for recipe in (*upper, last))
    assert all(len(parse_flags(recipe.flags)) == len(recipe.flags) for recipe in upper)


def test_the_key_follows_the_card_and_the_versions(card, installed):
    first = BACKEND.key_parts(CUDA)
    card.name = "RTX 3080"
    installed["tensorrt-cu13-bindings"] = "11.1.1.1"
    assert [name for name, value in BACKEND.key_parts(CUDA).items() if value != first[name]] == ["tensorrt", "gpu"]


@pytest.mark.parametrize(("card_gb", "workspace_gb"), [(8, 1), (80, 2)])
def test_the_workspace_limit_follows_the_card(card, card_gb, workspace_gb):
    card.total_memory = card_gb * 2**30
    assert BACKEND.workspace_bytes(CUDA) == workspace_gb * 2**30


@pytest.mark.parametrize(
    ("change", "what"),
    [
        ({"torch-tensorrt": "2.9.0"}, "the torch-tensorrt for torch 2.14.1+cu130 (found 2.9.0)"),
        ({"tensorrt-cu13-bindings": None}, "TensorRT"),
    ],
)
def test_the_install_command_keeps_the_installed_torch(installed, change, what):
    before = BACKEND.toolchain(CUDA)
    assert BACKEND.probe(CUDA, RECIPES[0].name) == []
    installed.update(change)
    (missing,) = BACKEND.probe(CUDA, RECIPES[0].name)
    assert missing.what == what
    assert missing.fix == pip_install("torch-tensorrt==2.14.*", "torch==2.14.1+cu130")
    assert BACKEND.toolchain(CUDA) != before


def test_another_cuda_needs_its_own_wheels(installed, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    del installed["torch-tensorrt"]
    assert BACKEND.probe(CUDA, "plain")[0].fix.endswith("/cu126")


def test_the_portable_build_gets_the_tools_that_tensorrts_stub_needs(card, installed, monkeypatch):
    card.major, card.minor = 9, 0
    monkeypatch.setattr(packages, "sys", types.SimpleNamespace(flags=types.SimpleNamespace(isolated=1)))
    del installed["torch-tensorrt"]
    tools, install = BACKEND.probe(CUDA, "plain")[0].fix.splitlines()
    assert tools.endswith("wheel-stub") and "--no-build-isolation" in install and "torch-tensorrt==2.14.*" in install


def test_the_rtx_edition_is_recognised_and_has_keys_of_its_own(card, installed):
    plain = BACKEND.key_parts(CUDA)
    installed.update({"torch-tensorrt": None, "torch-tensorrt-rtx": "2.14.0"})
    (missing,) = BACKEND.probe(CUDA, "plain")
    assert missing.what == "TensorRT" and "torch-tensorrt-rtx==2.14.*" in missing.fix
    installed["tensorrt-rtx-cu13-bindings"] = "1.6.1.120"
    assert BACKEND.probe(CUDA, "plain") == []
    assert BACKEND.key_parts(CUDA)["tensorrt"] != plain["tensorrt"]


def test_an_older_torch_is_named(installed):
    installed["torch"] = "2.9.1"
    assert BACKEND.probe(CUDA, "plain")[0].what == "torch 2.14 or newer (found 2.9.1)"


def test_flags_are_typed_and_the_last_wins():
    flags = ["optimization_level=1", "optimization_level = 5", "use_fp32_acc=False", "tiling_optimization_level=fast"]
    assert parse_flags(flags) == {"optimization_level": 5, "use_fp32_acc": False, "tiling_optimization_level": "fast"}


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("optimisation_level=5", "nearest is 'optimization_level'"),
        ("reuse_cached_engines=True", "not a TensorRT flag that can be set"),
        ("timing_cache_path=timings", "not a TensorRT flag that can be set"),
        ("", "not a TensorRT flag that can be set"),
        ("optimization_level=high", "a whole number"),
        ("use_fp32_acc", "True or False"),
    ],
)
def test_a_bad_flag_is_an_error(flag, message):
    with pytest.raises(ValueError, match=message):
        parse_flags([flag])


@pytest.fixture
def shared(tmp_path, monkeypatch):
    monkeypatch.setattr(kept_files.KEPT_FILES, "folder", tmp_path / "shared")
    return tmp_path / "shared"


def swap_timings(folder, new, valid_for="card"):
    """Do what a build does to the timings, and give those that it found."""
    folder.mkdir(exist_ok=True)
    with private_timings(folder, valid_for) as path:
        found = path.read_bytes() if path.exists() else None
        path.write_bytes(new)
    assert os.listdir(folder) == []
    return found


def test_timings_pass_to_the_next_build_for_the_same_card(shared, tmp_path):
    assert swap_timings(tmp_path / "a", b"first") is None
    assert swap_timings(tmp_path / "b", b"other", valid_for="another card") is None
    assert swap_timings(tmp_path / "c", b"second") == b"first"


def test_a_failed_build_and_a_damaged_file_pass_nothing_on(shared, tmp_path):
    swap_timings(tmp_path / "a", b"good")
    with pytest.raises(RuntimeError), private_timings(tmp_path / "a", "card") as path:
        path.write_bytes(b"half")
        raise RuntimeError
    assert swap_timings(tmp_path / "a", b"good") == b"good"
    (file,) = shared.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert swap_timings(tmp_path / "a", b"good") is None


def test_builds_at_once_never_see_a_torn_file(shared, tmp_path):
    versions = [bytes([number]) * 200_000 for number in range(4)]
    swap_timings(tmp_path / "first", versions[0])
    with ThreadPoolExecutor(4) as pool:
        seen = pool.map(lambda n: {swap_timings(tmp_path / str(n), versions[n]) for _ in range(10)}, range(4))
        assert set().union(*seen) <= set(versions)
    assert len(os.listdir(shared)) == 1


def test_a_killed_writers_draft_goes_in_the_end(shared, tmp_path):
    shared.mkdir()
    (shared / "tensorrt-0.0.draft").touch()
    os.utime(shared / "tensorrt-0.0.draft", (0, 0))
    swap_timings(tmp_path / "a", b"good")
    assert [path.suffix for path in shared.iterdir()] == [".timings"]


def test_builds_work_without_a_usable_cache(shared, tmp_path, monkeypatch):
    shared.write_text("a file where the folder should be")
    assert [swap_timings(tmp_path / "a", b"lost") for _ in range(2)] == [None, None]
    kept_files.KEPT_FILES.folder = None
    assert [swap_timings(tmp_path / "a", b"lost") for _ in range(2)] == [None, None]


def test_the_files_that_were_used_longest_ago_make_room(shared, monkeypatch):
    monkeypatch.setattr(kept_files, "_MOST_BYTES", 2500)
    files = kept_files.KEPT_FILES
    for name in ("read again", "forgotten"):
        files.write("kernels", name, bytes(1000))
    for path in shared.iterdir():
        os.utime(path, (1, 1))
    assert files.read("kernels", "read again")
    files.write("kernels", "new", bytes(1000))
    assert [bool(files.read("kernels", name)) for name in ("read again", "forgotten", "new")] == [True, False, True]


def test_clearing_takes_the_kept_files_and_nothing_takes_the_users_own_beside_them(tmp_path, monkeypatch):
    files, folder = kept_files.KEPT_FILES, tmp_path / KEPT_FOLDER
    monkeypatch.setattr(files, "folder", folder)
    monkeypatch.setattr(kept_files, "_MOST_BYTES", 2500)
    folder.mkdir()
    for name in ("model.safetensors", "letter.draft"):
        (folder / name).write_bytes(bytes(3000))
        os.utime(folder / name, (1, 1))
    files.write("kernels", "engine", b"code")
    assert files.read("kernels", "engine") == b"code"
    Store(tmp_path, 1 << 20).clear()
    assert sorted(os.listdir(folder)) == ["letter.draft", "model.safetensors"]


def bound(dtype="float16", smallest=(2, 8), largest=(16, 8)):
    return {"dtype": dtype, "smallest": list(smallest), "largest": list(largest)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"in": bound("float32")}, "in is float32 from .* not float16"),
        ({"in": bound(largest=(8, 8))}, r"to \[8, 8\], not float16 from \[2, 8\] to \[16, 8\]"),
        ({"out": bound("bfloat16", (VARIES, 8), (VARIES, 8))}, "out is bfloat16"),
        ({"out": bound("float16", (VARIES, 4), (VARIES, 4))}, "out is float16"),
        ({"out": bound("float16", (VARIES,), (VARIES,))}, "out is float16"),
        ({"extra": bound()}, "gives .*extra"),
    ],
)
def test_an_engine_must_take_what_the_server_binds(change, message):
    inputs, outputs = {"in": bound(), "unread": bound()}, {"out": bound("float16", (VARIES, 8), (VARIES, 8))}
    found = {"in": bound(), "out": bound("float16", (VARIES, VARIES), (VARIES, VARIES))}
    require_same(inputs, outputs, found)
    with pytest.raises(RuntimeError, match=message):
        require_same(inputs, outputs, found | change)
