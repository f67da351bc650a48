import shutil
import subprocess

import pytest

from comfyui_kiln.runtime.builds import reproducer


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_clone_names_its_commit_and_a_download_none(tmp_path, monkeypatch):
    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True).strip()

    monkeypatch.setattr(reproducer, "PACK_ROOT", tmp_path)
    monkeypatch.setattr(reproducer, "_commit", reproducer._commit.__wrapped__)
    assert "commit" not in reproducer.versions()
    git("init")
    for message in ("first", "second"):
        git("commit", "--allow-empty", "--message", message)
    assert reproducer.versions()["commit"] == git("rev-parse", "--short=7", "HEAD")
