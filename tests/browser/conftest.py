import importlib.util
import os
import shutil
import sys

import pytest

from support.injection import Faults
from support.servers import start_server
from support.twins import settle, wait_for

# As a bad setting, it reaches the panel and the report.
MARKUP = "<img src=x>"


@pytest.fixture(scope="package")
def faults(tmp_path_factory):
    if sys.platform == "win32":
        pytest.skip("the faulty compiler is a shell script")
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="package")
def front_end_flags():
    """KILN_TEST_FRONT_END names a front end's `static` folder, to use in place of the installed one."""
    front_end = os.environ.get("KILN_TEST_FRONT_END")
    return ["--front-end-root", front_end] if front_end else []


@pytest.fixture(scope="package")
def server(tmp_path_factory, faults, front_end_flags):
    env = {**faults.env, "KILN_STALL_S": MARKUP}
    with start_server(tmp_path_factory.mktemp("browser"), flags=front_end_flags, env=env) as started:
        yield started


@pytest.fixture(scope="package")
def chromium(front_end_flags):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("there is no chromium on PATH")
    if not (front_end_flags or importlib.util.find_spec("comfyui_frontend_package")):
        pytest.skip("comfyui-frontend-package is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture(scope="package")
def shared_editor(chromium, server):
    from browser.editor import Editor

    return Editor(chromium, server)


@pytest.fixture
def editor(shared_editor, server, faults):
    """One page serves all tests, as the front end takes seconds to start. Each leaves the server idle."""
    yield shared_editor
    shared_editor.page.keyboard.press("Escape")
    faults.set("")
    server.post("/harness/release_worker")
    server.interrupt()
    wait_for(lambda: not server.get("/queue")["queue_running"])
    settle(server)
    server.post("/kiln/retry")
    assert not shared_editor.take_errors()
