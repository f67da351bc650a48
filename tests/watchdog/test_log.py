"""The log is bounded, and no byte sequence hides a message."""

import random

import pytest

from comfyui_kiln.watchdog.log import HEAD_BYTES, MAX_FILE_BYTES, TAIL_BYTES
from support.supervised import read_log, run
from watchdog.processes import ENVIRONMENT, compiler, wait_until

MESSAGE = "error: bad op"


def test_a_flood_keeps_its_first_and_last_words(start, limits, tmp_path):
    child = start("say=first words", "flood=30", "say=last words", "exit_with=1")
    assert child.watch(limits()).kind == "error"
    text = child.log_text()
    assert text.startswith("first words\n")
    assert text.endswith("last words\n")
    assert text.count("output left out") == 1
    assert len(text) < HEAD_BYTES + TAIL_BYTES + 100
    assert (tmp_path / "log").stat().st_size <= MAX_FILE_BYTES


def test_the_file_is_trimmed_while_the_child_runs(started, limits, tmp_path):
    child = started("flood=5", "mark=ready", "await_mark=go", "say=after the trim")
    assert child.watch(limits(), until=lambda: (tmp_path / "log").stat().st_size <= MAX_FILE_BYTES).kind == "done"
    (tmp_path / "go").touch()
    assert child.watch(limits()).kind == "done"
    assert child.log_text().endswith("after the trim\n")
    assert b"\0" not in (tmp_path / "log").read_bytes()


def test_each_job_of_a_reused_child_has_its_own_output(started, limits, tmp_path):
    child = started("say=first job", "mark=ready", "await_mark=go", "say=second job", "mark=said", "exit_with=1")
    assert child.log_text() == "first job\n"
    (tmp_path / "go").touch()
    wait_until((tmp_path / "said").exists)
    assert child.watch(limits()).kind == "error"
    assert child.log_text() == "second job\n"


def test_what_a_python_printed_survives_its_crash_whatever_its_environment(tmp_path, limits):
    env = {**ENVIRONMENT, "PYTHONUNBUFFERED": "", "PYTHONIOENCODING": "cp1252"}
    command = compiler(tmp_path, "enrol", "print_text=Zoë 模型", "abort")
    assert run(command, log_path=tmp_path / "log", limits=limits(), env=env).kind == "crash"
    assert read_log(tmp_path / "log").startswith("Zoë 模型\n")


def test_a_child_that_prints_garbage(start, limits):
    child = start("say_hex=fffe8000c3", f"say={MESSAGE}", "say_hex=e282", "exit_with=1")
    assert child.watch(limits()).kind == "error"
    assert MESSAGE in child.log_text()


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("Ошибка: bad op\n".encode("utf-8-sig"), "Ошибка: bad op\n"),
        ("Größe: bad op\n".encode("cp1252"), "Gr\ufffd\ufffde: bad op\n"),
        (b"\x1b[1;31merror:\x1b[0m bad\x00\x07 op\n", "error: bad op\n"),
        (b"one\r\ntwo\r\r\n50%\r100%\n", "one\ntwo\n50%\n100%\n"),
    ],
    ids=["utf-8", "other bytes", "colours and controls", "line ends"],
)
def test_output_is_read_as_plain_utf8(tmp_path, data, text):
    (tmp_path / "log").write_bytes(data)
    assert read_log(tmp_path / "log") == text


def test_random_bytes_never_hide_the_message(tmp_path):
    generator = random.Random(0)
    alphabet = [b"\0", b"\n", b"\n\0", b"\xff\xfe", b"\x1b[", b"\r", b"\xe2", b"\x80", b"1;"]
    for _ in range(500):
        before, after = (b"".join(generator.choices(alphabet, k=generator.randrange(8))) for _ in range(2))
        (tmp_path / "log").write_bytes(before + b"\n" + MESSAGE.encode() + after)
        assert MESSAGE in read_log(tmp_path / "log"), (before, after)


def test_a_missing_log_is_empty(tmp_path):
    assert read_log(tmp_path / "log") == ""
