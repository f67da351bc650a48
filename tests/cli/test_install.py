import json
import shutil
import subprocess
import sys

import pytest

from locations import PACK_ROOT


@pytest.fixture
def custom_nodes(tmp_path):
    folder = tmp_path / "Comfy Üi" / "custom_nodes"
    folder.mkdir(parents=True)
    (folder.parent / "main.py").touch()
    (folder.parent / "comfy").mkdir()
    return folder


def clone_into(folder):
    for package in PACK_ROOT.glob("*/__init__.py"):
        shutil.copytree(package.parent, folder / package.parent.name, ignore=shutil.ignore_patterns("__pycache__"))
    for module in PACK_ROOT.glob("*.py"):
        shutil.copy(module, folder)
    return folder


def test_install_and_uninstall_can_be_repeated(kiln, custom_nodes):
    for _ in range(2):
        assert kiln("install", custom_nodes.parent)[0] == 0
        assert [path.resolve() for path in custom_nodes.iterdir()] == [PACK_ROOT]
    for _ in range(2):
        assert kiln("uninstall", custom_nodes.parent)[0] == 0
        assert not list(custom_nodes.iterdir())


def test_another_folder_is_refused(kiln, tmp_path):
    code, _, complaint = kiln("install", tmp_path)
    assert code == 2 and "is not ComfyUI's folder" in complaint


@pytest.mark.parametrize("command", ["install", "uninstall"])
def test_a_folder_of_the_links_name_is_left_alone(kiln, custom_nodes, command):
    (custom_nodes / "comfyui-kiln").mkdir()
    code, _, complaint = kiln(command, custom_nodes.parent)
    assert code == 2 and "not a link that Kiln made" in complaint
    assert (custom_nodes / "comfyui-kiln").is_dir()


def test_no_second_copy_is_installed_beside_a_clone(kiln, custom_nodes):
    clone = clone_into(custom_nodes / "Kiln")
    code, _, complaint = kiln("install", custom_nodes.parent)
    assert code == 2 and str(clone) in complaint
    clone.rename(custom_nodes / "Kiln.disabled")
    assert kiln("install", custom_nodes.parent)[0] == 0


def test_a_clone_runs_the_command_line_and_finds_its_comfyui(kiln, custom_nodes, monkeypatch):
    clone = clone_into(custom_nodes / "ComfyUI-Kiln.v2")
    for name in ("KILN_CACHE_DIR", "COMFYUI_PATH"):
        monkeypatch.delenv(name, raising=False)

    def answer(*arguments):
        return json.loads(subprocess.check_output([sys.executable, clone, *arguments, "--json"]))

    assert answer("cache", "list")["folder"] == str(custom_nodes.parent / "user" / "__kiln")
    assert answer("install", custom_nodes.parent)["link"] == str(clone)
    assert list(custom_nodes.iterdir()) == [clone]
