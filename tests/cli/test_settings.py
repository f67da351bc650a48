import json
from pathlib import Path

import pytest

from comfyui_kiln.runtime.settings import Settings, load_settings

EVERY_SETTING = {
    "mode": "cache-only",
    "apply": "everywhere",
    "cache_dir": str(Path("/données/キャッシュ").absolute()),
    "cache_gb": 2.5,
    "temp_dir": str(Path("/scratch").absolute()),
    "timeout_s": 90,
    "memory_gb": 4,
    "graphs": False,
    "prefetch": False,
    "stall_s": 30,
    "turn_after_s": 0,
    "flags": {"iree": ["--iree-opt-level=O3"]},
    "recipe": {"inductor": "aoti"},
    "target": "gfx942",
    "build_on_card": True,
    "try_all": True,
    "check_percent": 2.5,
}


def load(folder, content, **environment):
    text = json.dumps(content) if isinstance(content, dict) else content
    (folder / "settings.json").write_bytes(text.encode() if isinstance(text, str) else text)
    return load_settings(folder, environment)


def values(settings):
    return {name: str(value) if isinstance(value, Path) else value for name, (value, _) in settings.in_force().items()}


def test_without_a_file_everything_is_at_its_default(tmp_path):
    assert load_settings(tmp_path, {}) == load_settings(None, {}) == Settings()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_the_file_is_read_however_an_editor_saved_it(tmp_path, encoding, newline):
    text = json.dumps({"version": 1, **EVERY_SETTING}, indent=2, ensure_ascii=False) + "\n"
    settings = load(tmp_path, text.replace("\n", newline).encode(encoding))
    assert (values(settings), settings.problems) == (EVERY_SETTING, [])
    assert set(settings.origins.values()) == {str(tmp_path / "settings.json")}


def test_every_setting_has_a_variable():
    environment = {
        f"KILN_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
        for name, value in EVERY_SETTING.items()
    }
    settings = load_settings(None, environment)
    assert (values(settings), settings.problems) == (EVERY_SETTING, [])
    assert list(settings.origins.values()) == list(environment)


def test_a_variable_wins_over_the_file_unless_it_is_empty_or_bad(tmp_path):
    content = {"cache_gb": 1, "stall_s": 2, "timeout_s": 3}
    settings = load(tmp_path, content, KILN_CACHE_GB="7", KILN_STALL_S="", KILN_TIMEOUT_S="soon")
    assert (settings.cache_gb, settings.stall_s, settings.timeout_s) == (7, 2, 3)
    assert settings.problems == ['KILN_TIMEOUT_S: timeout_s = "soon" must be a plain number from 1 to 1000000000.']


def test_quotes_and_spaces_that_windows_leaves_in_a_variable_are_dropped(tmp_path):
    settings = load_settings(None, {"KILN_MODE": "off ", "KILN_CACHE_DIR": f'"{tmp_path}"'})
    assert (settings.mode, settings.cache_dir) == ("off", tmp_path)


def test_a_misspelt_variable_is_reported_and_an_unrelated_one_is_not():
    problems = load_settings(None, {"KILN_CACHEDIR": "x", "KILN_PYTHON": "y", "KILN_BACKEND_CACHE": "z"}).problems
    assert problems == ["The variable KILN_CACHEDIR is not a setting; did you mean KILN_CACHE_DIR?"]


def test_a_variable_names_the_file_and_paths_in_it_start_there(tmp_path):
    (tmp_path / "fleet.json").write_text('{"cache_dir": "artifacts"}')
    assert load_settings(None, {"KILN_SETTINGS": str(tmp_path / "fleet.json")}).cache_dir == tmp_path / "artifacts"
    (problem,) = load_settings(None, {"KILN_SETTINGS": str(tmp_path / "absent.json")}).problems
    assert "absent.json was not used: it cannot be read" in problem


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("timeout", 5, 'did you mean "timeout_s"?'),
        ("mode", "cached", 'did you mean "cache-only"?'),
        ("recipe", {"inductor": "aot"}, 'for inductor must be one of wrapper, aoti; did you mean "aoti"?'),
        ("recipe", {"iree": "fast"}, "must be one of kernels, tiled"),
        ("recipe", {"tensorrt": "fast"}, "must be one of fused"),
        ("cache_gb", 1e300, "from 0.001 to 1000000000"),
        ("memory_gb", 1e300, "from 0.1 to 1000000000"),
        pytest.param("timeout_s", 10**400, "from 1 to 1000000000", id="400 digits"),
        ("cache_dir", "%NOT_THERE%/kiln", "uses %NOT_THERE%, which is not set"),
        ("cache_dir", '""', "not empty"),
        pytest.param("cache_dir", "a" * 5000, "limit of 4096 characters", id="long"),
        ("mode", ["off"], "must be one of on, off, cache-only"),
        ("memory_gb", 0, "the nearest valid value is 0.1"),
        ("cache_gb", "2,5", "must be a plain number"),
        ("cache_gb", True, "must be a plain number"),
        ("cache_gb", float("inf"), "must be a plain number"),
        ("cache_dir", "C:\temp", "control character"),
        ("cache_dir", 3, "must be text"),
        ("origins", {}, "is not a setting"),
        ("recipe", {"iree": " "}, "must be text that is not empty"),
        ("recipe", "aoti", "must be an object by backend"),
        ("flags", {"ire": []}, 'did you mean "iree"?'),
        ("flags", {"iree": "--a"}, 'such as ["--a"]'),
        ("flags", ["--a"], "must be an object by backend"),
    ],
)
def test_a_bad_setting_is_reported_and_costs_no_other(tmp_path, name, value, advice):
    settings = load(tmp_path, {name: value, "stall_s": 5})
    (problem,) = settings.problems
    assert name in problem and advice in problem and len(problem) < 500
    assert values(settings) == {**values(Settings()), "stall_s": 5}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{\n"cache_gb": 5,\n"mode" "off"}', "line 3"),
        (r'{"cache_dir": "C:\Kiln"}', "C:/temp"),
        ('{"cache_dir": "données"}'.encode("cp1252"), "save it as UTF-8"),
        ('{"cache_gb": 5,\n}', "comma"),
        ('{\n// ours\n"cache_gb": 5}', "no comments"),
        ("{'cache_gb': 5}", "plain double quotes"),
        ("[]", "one object"),
        ("", "it is empty"),
        pytest.param("[" * 100_000, "more than 100 levels", id="nested"),
        pytest.param('{"flags": ' + "[" * 600 + "]" * 600 + "}", "more than 100 levels", id="nested less"),
        pytest.param(json.dumps(dict.fromkeys(range(50_000), 1)), "50,000 keys, and the limit is 100", id="keys"),
        pytest.param(json.dumps({"target": "a" * 2**20}), "limit of 1 MB", id="large"),
    ],
)
def test_a_broken_file_is_reported_and_not_used(tmp_path, content, cause):
    settings = load(tmp_path, content)
    (problem,) = settings.problems
    assert "settings.json" in problem and cause in problem
    assert values(settings) == values(Settings())
    assert settings.cache_doubt == problem


def test_a_repeated_setting_is_reported(tmp_path):
    settings = load(tmp_path, '{"stall_s": 1, "stall_s": 2}')
    assert settings.stall_s == 2 and "set twice" in settings.problems[0]


@pytest.mark.parametrize("text", ["20", " 20 ", "+20.", "2e1", "2_0", "２０"])
def test_a_number_may_be_given_as_text(tmp_path, text):
    settings = load(tmp_path, {"timeout_s": text})
    assert (settings.timeout_s, settings.problems) == (20, [])


@pytest.mark.parametrize(
    ("typed", "mode"),
    [
        ("OFF", "off"),
        ("0", "off"),
        ("false", "off"),
        (False, "off"),
        ("No", "off"),
        (1, "on"),
        ("Cache_Only", "cache-only"),
    ],
)
def test_a_mode_is_understood_however_it_is_spelt(tmp_path, typed, mode):
    for settings in (load(tmp_path, {"mode": typed}), load_settings(None, {"KILN_MODE": str(typed)})):
        assert (settings.mode, settings.problems, "mode" in settings.origins) == (mode, [], True)


def test_letter_case_matters_only_in_paths_and_flags(tmp_path):
    content = {"Cache-GB": 5, "TARGET": "SM_86", "flags": {"IREE": ["--iree-opt-level=O3"]}}
    settings = load(tmp_path, content, KILN_RECIPE='{"Inductor":"AOTI"}')
    assert (settings.cache_gb, settings.target, settings.problems) == (5, "sm_86", [])
    assert (settings.recipe, settings.flags) == ({"inductor": "aoti"}, {"iree": ["--iree-opt-level=O3"]})


@pytest.mark.parametrize(
    "typed",
    [
        " HERE/kiln ",
        '"HERE/kiln"',
        "“HERE/kiln”",
        "\u202aHERE/kiln",
        "$HOME/kiln",
        "${HOME}/kiln",
        "%LOCALAPPDATA%/kiln",
        "$env:LOCALAPPDATA/kiln",
        "HERE/$NAME",
    ],
)
def test_a_folder_is_the_one_that_was_meant(tmp_path, typed):
    typed = typed.replace("HERE", str(tmp_path))
    variables = {"HOME": str(tmp_path), "LOCALAPPDATA": str(tmp_path), "NAME": "kiln"}
    settings = load(tmp_path, {"cache_dir": typed}, KILN_TEMP_DIR=typed, **variables)
    assert (settings.cache_dir, settings.temp_dir, settings.problems) == (tmp_path / "kiln", tmp_path / "kiln", [])


def test_a_folder_that_exists_keeps_a_name_that_looks_like_a_variable(tmp_path):
    (folder := tmp_path / "$HOME").mkdir()
    assert load(tmp_path, {"cache_dir": str(folder)}, HOME="elsewhere").cache_dir == folder


@pytest.mark.parametrize(
    ("content", "variables", "is_in_doubt"),
    [
        ({"cache_gb": "100 GB"}, {}, True),
        ({"max_size": 100}, {}, True),
        ({}, {"KILN_CACHEGB": "100"}, True),
        ({"cache_gb": 1}, {"KILN_CACHE_GB": "1OO"}, True),
        ({"cache_gb": 1, "cache_dir": "$NOT_THERE"}, {}, True),
        ({}, {"KILN_SETTINGS": "$NOT_THERE/fleet.json"}, True),
        ('{"cache_gb": 100, "cache_gb": 1}', {}, True),
        ({"cache_gb": 100, "comment": "ours"}, {}, False),
        ({"stall_s": "soon"}, {}, False),
    ],
)
def test_only_a_slip_that_may_be_about_the_cache_puts_it_in_doubt(tmp_path, content, variables, is_in_doubt):
    settings = load(tmp_path, content, **variables)
    (problem,) = settings.problems
    assert settings.cache_doubt == (problem if is_in_doubt else "")
