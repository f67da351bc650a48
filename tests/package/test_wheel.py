"""Installs Kiln outside the checkout, into an environment that borrows this one's torch."""

import email
import json
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from harness import ComfyServer
from locations import PACK_ROOT
from support.twins import render_twins
from workflows.examples import NAMES

NOT_SHIPPED = {"benchmarks", "docs", "scripts", "tests"}
# Nothing may be fetched: the build uses the setuptools that came with torch.
OFFLINE = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path.as_posix() for path in found if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, since a build writes beside the source."""
    copy = tmp_path_factory.mktemp("source") / "kiln"
    return shutil.copytree(PACK_ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.egg-info", "dist", "build", "venv"))


@pytest.fixture(scope="module")
def shipped(source):
    """Every file of every folder that is not known to be for developers."""
    paths = map(Path, files_in(source))
    return {
        path.as_posix()
        for path in paths
        if (path.parts[0] not in NOT_SHIPPED if len(path.parts) > 1 else path.suffix == ".py")
    }


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    copy = shutil.copytree(source, folder / "kiln")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", *OFFLINE, copy, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def git_url(source, tmp_path_factory):
    copy = shutil.copytree(source, tmp_path_factory.mktemp("git") / "kiln")
    shutil.copy(PACK_ROOT / ".gitattributes", copy)
    for command in (["init"], ["add", "."], ["-c", "user.name=Test", "-c", "user.email=", "commit", "-m", "Kiln"]):
        run("git", *command, cwd=copy)
    return f"git+{copy.as_uri()}"


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=sys.platform != "win32")
        self.folder = folder
        self.programs = folder / ("Scripts" if sys.platform == "win32" else "bin")
        self.packages = Path(self.run("python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
        (self.packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    def run(self, program, *arguments):
        return run(self.programs / program, *arguments, cwd=self.folder)


def test_the_wheel_holds_the_whole_pack_and_nothing_else(wheel, shipped):
    with zipfile.ZipFile(wheel) as archive:
        held = {name.removeprefix("comfyui_kiln/") for name in archive.namelist() if ".dist-info/" not in name}
    assert held == shipped
    assert {".h", ".cpp", ".js", ".json", ".jpg"} <= {Path(name).suffix for name in held}


def test_the_wheel_has_its_extras_and_never_asks_for_torch(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        metadata = email.message_from_bytes(archive.read(name))
    assert metadata.get_all("Provides-Extra") == ["iree", "tensorrt", "tensorrt-rtx"]
    assert [line for line in metadata.get_all("Requires-Dist") if "extra ==" not in line] == ["psutil", "pydantic>=2"]


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
@pytest.mark.slow
def test_an_installed_kiln_links_renders_and_unlinks(request, origin, shipped, tmp_path):
    environment = Environment(tmp_path / "venv")
    extra = "[iree]" if origin == "wheel" else ""
    environment.run("python", "-m", "pip", "install", *OFFLINE, f"{request.getfixturevalue(origin)}{extra}")
    assert {path.name.partition("-")[0] for path in environment.packages.glob("*.dist-info")} == {"comfyui_kiln"}
    assert files_in(environment.packages / "comfyui_kiln") == shipped

    custom_nodes = tmp_path / "ComfyUI" / "custom_nodes"
    custom_nodes.mkdir(parents=True)
    link = Path(json.loads(environment.run("kiln", "install", custom_nodes.parent, "--json"))["link"])
    assert link.resolve() == (environment.packages / "comfyui_kiln").resolve()

    with ComfyServer(tmp_path / "server", flags=["--fp32-unet"], kiln=False, extra_packs=[link]) as server:
        twins = render_twins(server, "wan", size=64, steps=1, cfg=1.0, kiln={"backend": "iree"})
        assert twins.assert_right_and_compiled().compiles > 0
        scripts = [path for path in server.get("/extensions") if path.startswith(f"/extensions/{link.name}/")]
        assert len(scripts) == sum(name.endswith(".js") for name in shipped)
        assert all(map(server.get, scripts))
        assert sorted(server.get("/workflow_templates")[link.name]) == NAMES
        for name in NAMES:
            assert server.get(f"/api/workflow_templates/{link.name}/{name}.json")["nodes"]

    environment.run("python", "-m", "comfyui_kiln", "uninstall", custom_nodes.parent)
    assert not list(custom_nodes.iterdir())
    assert files_in(environment.packages / "comfyui_kiln") == shipped
