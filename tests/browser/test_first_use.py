"""A new user's first minutes, on a server of their own. The manual's screenshots come from here."""

import os
from pathlib import Path

import pytest

from harness import ServerError
from support.servers import start_server
from support.twins import settle
from workflows.examples import seeded

expect = pytest.importorskip("playwright.sync_api").expect

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory, front_end_flags):
    with start_server(tmp_path_factory.mktemp("first"), flags=front_end_flags) as started:
        yield started


@pytest.fixture(scope="module")
def editor(chromium, server):
    from browser.editor import Editor

    opened = Editor(chromium, server)
    yield opened
    opened.page.close()
    assert not opened.take_errors()


def photograph(editor, name):
    if folder := os.environ.get("KILN_TEST_SCREENSHOTS"):
        editor.page.mouse.move(800, 10)
        editor.page.screenshot(path=Path(folder, f"{name}.png"))


def test_an_example_is_built_in_the_background_and_its_cache_can_be_cleared(editor, server):
    editor.load_example("kiln_sd15", seeded("kiln_sd15", size=128))
    jobs, cache = editor.section("Jobs"), editor.section("Cache")
    editor.history(editor.run())
    expect(cache).to_contain_text("ResBlock")
    expect(jobs.locator("[data-state=running]")).to_contain_text("compile")
    photograph(editor, "building")
    settle(server)
    expect(editor.node_text("state")).to_contain_text("The next run uses them")

    editor.history(editor.run())
    expect(editor.node_text("state")).to_contain_text("× ")
    expect(editor.node_text("report")).to_contain_text("compiled with")
    expect(jobs).to_contain_text(f"{server.status()['calls']['compiled']} of ")
    photograph(editor, "compiled")

    # `auto` has gone on to try IREE.
    settle(server)
    entries = server.get("/kiln/cache")["entries"]
    editor.clear_cache("Cancel")
    expect(cache).to_contain_text(f"{entries} entries")
    editor.clear_cache("Delete")
    expect(cache.get_by_role("status")).to_have_text(f"Removed {entries} entries.")
    expect(cache).to_contain_text("0 entries, 0 B")

    compiles = server.status()["compiles"]
    editor.history(editor.run())
    settle(server)
    assert server.status()["compiles"] > compiles


def test_the_doctor_examines_each_backend_and_runs_once_at_a_time(editor, server):
    doctor = editor.section("Doctor")
    editor.press(doctor, "Check")
    expect(doctor.get_by_role("button", name="Check")).to_be_disabled()
    with pytest.raises(ServerError, match="running already"):
        server.post("/kiln/doctor")
    findings = doctor.get_by_role("listitem")
    expect(findings).to_contain_text(["inductor", "iree", "tensorrt"])
    expect(findings.first).to_contain_text("works")
    expect(doctor.get_by_role("button", name="Check")).to_be_enabled()
    expect(doctor).to_contain_text("torch")
