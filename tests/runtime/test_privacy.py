import getpass

import pytest

from comfyui_kiln.runtime.privacy import scrubbed


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("/var/tmp/torchinductor_anna/a.cpp", "/var/tmp/torchinductor_<user>/a.cpp"),
        (r'"D:\\Anna\\models"', r'"D:\\<user>\\models"'),
        ("/mnt/anna", "/mnt/<user>"),
        ('/mnt/savanna /annals "anna": 1', '/mnt/savanna /annals "anna": 1'),
    ],
)
def test_the_users_name_leaves_paths_and_stays_as_a_word(monkeypatch, text, shared):
    monkeypatch.setattr(getpass, "getuser", lambda: "anna")
    assert scrubbed(text, {}) == shared
