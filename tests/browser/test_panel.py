import json
import re
import zipfile

import pytest

from support.injection import survivors
from support.twins import wait_for
from workflows.examples import node_id, seeded

expect = pytest.importorskip("playwright.sync_api").expect

COMPILER_ERROR = "error: no match for vector<float> & <img src=x>"


def load_wan(editor, **widgets):
    graph = seeded("kiln_wan")
    graph[node_id(graph, "KilnCompileModel")]["inputs"].update(backend="inductor", mode="wait", **widgets)
    editor.load_example("kiln_wan", graph)


def test_a_build_shows_its_progress_and_can_be_cancelled(editor, faults):
    faults.set("spin")
    load_wan(editor)
    jobs = editor.section("Jobs")
    editor.run()
    running = jobs.locator("[data-state=running]")
    expect(running).to_contain_text(re.compile(r"inductor.*compile.* · .*\d s · [\d.]+\s[MG]B"))
    expect(editor.node_text("state")).to_contain_text(re.compile(r"Compiling, 0 done so far\s.* with inductor"))
    pids = wait_for(faults.spinning)

    editor.press(editor.section("Doctor"), "Check")
    expect(editor.section("Doctor").get_by_role("status")).to_contain_text("Wait until")
    editor.clear_cache("Delete")
    expect(editor.section("Cache").get_by_role("status")).to_contain_text("Wait until")

    editor.press(running, "Cancel")
    expect(jobs.locator("[data-state=cancelled]")).to_contain_text("cancelled")
    assert not survivors(pids)
    # The sampler goes on, to the next block's build.
    expect(running).to_be_visible()


@pytest.fixture
def compiler_with_markup(faults):
    honest = faults.compiler.read_text()
    refusal = f'case "$*" in *.cpp*) echo "kernel.cpp:3:1: {COMPILER_ERROR}" >&2; exit 1;; esac\nexec '
    faults.compiler.write_text(honest.replace("exec ", refusal, 1))
    yield
    faults.install_compiler()


@pytest.mark.usefixtures("compiler_with_markup")
@pytest.mark.slow
def test_a_failure_is_shown_as_text_with_advice_and_a_reproducer(editor):
    load_wan(editor, on_failure="error")
    failures = editor.section("Failures")
    assert editor.history(editor.run())["status"]["status_str"] == "error"
    card = failures.get_by_role("listitem").filter(has_text=COMPILER_ERROR).first
    expect(card).to_contain_text("Choose another backend")
    expect(editor.node_text("state")).to_contain_text(COMPILER_ERROR)
    expect(editor.page.locator(".kiln-panel").get_by_role("alert")).to_contain_text('stall_s = "<img src=x>"')
    expect(editor.page.locator(".kiln-panel img, .kiln-node-text *")).to_have_count(0)

    # Older front ends cover the page with the error.
    editor.page.keyboard.press("Escape")
    with editor.page.expect_download() as download:
        editor.press(card, "Download reproducer")
    with zipfile.ZipFile(download.value.path()) as archive:
        folder = download.value.suggested_filename.removesuffix(".zip")
        assert COMPILER_ERROR in json.loads(archive.read(f"{folder}/reproducer.json"))["failure"]["cause"]
        assert f"{folder}/log.txt" in archive.namelist()

    editor.press(failures, "Retry")
    expect(failures.get_by_role("status")).to_contain_text(re.compile(r"Forgot [1-9]"))
    expect(failures).to_contain_text("No job in the list has failed.")


def test_the_panel_says_when_the_server_does_not_answer_and_recovers(editor):
    editor.section("Jobs")
    notice = editor.page.locator(".kiln-panel .kiln-notice")
    editor.page.route("**/kiln/status", lambda route: route.abort())
    expect(notice).to_contain_text("does not answer")
    editor.toggle_panel()
    expect(notice).to_have_count(0)
    editor.page.unroute("**/kiln/status")
    editor.toggle_panel()
    expect(notice).to_contain_text("stall_s")
