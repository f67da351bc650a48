import os

import pytest

from comfyui_kiln.cli import main
from comfyui_kiln.runtime.builds.worker_process import INTERMEDIATES_VARIABLE


@pytest.fixture
def kiln(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, with a cache of its own. Gives the exit code, stdout and stderr."""
    for name in [name for name in os.environ if name.startswith("KILN_") and name != INTERMEDIATES_VARIABLE]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as refusal:
            code = refusal.code
        return code, *capsys.readouterr()

    return run
