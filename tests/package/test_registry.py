"""The Comfy Registry's rules, and the metadata that it reads."""

import ast
import re

import pytest

from comfyui_kiln import __version__
from locations import PACK_ROOT

PACKAGES = sorted(marker.parent for marker in PACK_ROOT.glob("*/__init__.py") if marker.parent.name != "tests")
SOURCES = [*PACK_ROOT.glob("*.py"), *(path for package in PACKAGES for path in package.rglob("*.py"))]
STARTS_PROCESSES = re.compile(
    r"subprocess\.(Popen|run|call|check_call|check_output|getoutput|getstatusoutput)"
    r"|os\.(system|popen|fork\w*|exec\w+|spawn\w+|posix_spawn\w*|startfile)"
    r"|asyncio\.create_subprocess_\w+|psutil\.Popen|pty\..*|multiprocessing\..*|.*\.ProcessPoolExecutor"
)


def called_names(source):
    """Every call's dotted name, with imports resolved."""
    nodes = list(ast.walk(ast.parse(source)))
    origins = {
        alias.asname or alias.name: f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in nodes
        if isinstance(node, (ast.Import, ast.ImportFrom))
        for alias in node.names
    }
    names = (ast.unparse(node.func).partition(".") for node in nodes if isinstance(node, ast.Call))
    return {origins.get(head, head) + dot + rest for head, dot, rest in names}


def files_that_call(pattern):
    return {
        path.relative_to(PACK_ROOT).as_posix()
        for path in SOURCES
        if any(re.fullmatch(pattern, name) for name in called_names(path.read_bytes()))
    }


def test_calls_are_found_under_any_import():
    source = "import os as o\nfrom subprocess import run as go\no.system(go(eval('1')))"
    assert called_names(source) == {"os.system", "subprocess.run", "eval"}


def test_nothing_calls_eval_or_exec():
    assert files_that_call(r"(builtins\.)?(eval|exec)") == set()
    scripts = list((PACK_ROOT / "web").rglob("*.js"))
    assert scripts and not [path for path in scripts if re.search(rb"\b(eval|new Function)\s*\(", path.read_bytes())]


def test_only_the_watchdog_starts_processes_in_the_server():
    outside = {name for name in files_that_call(STARTS_PROCESSES) if not name.startswith("watchdog/")}
    assert outside == {"backends/iree/compiler.py"}, "only the worker imports a backend's build half"
    assert files_that_call(r"(.*\.)?watchdog\.(Child|run)") == {"runtime/builds/worker_process.py", "cli/own_server.py"}


def test_nothing_is_installed_at_run_time():
    assert files_that_call(r"(pip|ensurepip|uv|runpy)\..*") == set()
    assert not [name for name in ("install.py", "prestartup_script.py", "setup.py") if (PACK_ROOT / name).exists()]
    for name in files_that_call(STARTS_PROCESSES) | files_that_call(r".*\.Child"):
        assert not re.search(rb"\bpip\b", (PACK_ROOT / name).read_bytes())


@pytest.mark.usefixtures("comfyui")
def test_comfyui_reads_the_metadata():
    from comfy_config.config_parser import extract_node_configuration

    read = extract_node_configuration(PACK_ROOT)
    assert (read.project.name, read.tool_comfy.display_name) == ("comfyui-kiln", "Kiln")
    assert read.project.version == __version__ and re.fullmatch(r"\d+\.\d+\.\d+", __version__)
    assert read.project.supported_comfyui_version == ">=0.3.75"
    assert read.project.dependencies == (PACK_ROOT / "requirements.txt").read_text().split()


def test_the_registrys_archive_leaves_out_the_tests_and_nothing_that_runs():
    lines = (PACK_ROOT / ".comfyignore").read_text().splitlines()
    left_out = [PACK_ROOT / line.strip("/") for line in lines if not line.startswith("#")]
    needed = [*SOURCES, *(PACK_ROOT / name for name in ("web", "workflows", "requirements.txt", "pyproject.toml"))]
    assert PACK_ROOT / "tests" in left_out and all(path.exists() for path in left_out)
    assert not [path for path in needed if any(map(path.is_relative_to, left_out))]
