"""Random faults strike a real server's builds. KILN_SOAK_FAULTS sets how many, and KILN_SOAK_SEED which."""

import os
import random
import signal
import time
from contextlib import suppress

import psutil
import pytest

from harness import ServerError, relative_error, workflow
from support.injection import survivors
from support.servers import start_server
from support.twins import TOLERANCE, open_jobs, render_twins, settle, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="the faults are POSIX signals")]

WAN = {"model": "wan", "size": 64, "steps": 2}
LATEST_MOMENT_S = 12


def descendants(server):
    return psutil.Process(server.pid).children(recursive=True)


def signal_in_the_tree(server, generator):
    with suppress(psutil.NoSuchProcess, IndexError):
        generator.choice(descendants(server)).send_signal(generator.choice([signal.SIGKILL, signal.SIGSEGV]))


def cancel_a_job(server, generator):
    with suppress(ServerError, IndexError):  # It may just have ended.
        server.post(f"/kiln/jobs/{generator.choice(open_jobs(server))['id']}/cancel")


def cancel_the_prompt(server, _):
    server.interrupt()


def damage_a_file(server, generator):
    files = sorted(path for path in (server.folder / "cache" / "v1").rglob("*") if path.is_file())
    with suppress(OSError, IndexError), generator.choice(files).open("r+b") as file:
        file.write(generator.randbytes(8))


def retry(server, _):
    server.post("/kiln/retry")


FAULTS = [signal_in_the_tree, cancel_a_job, cancel_the_prompt, damage_a_file, retry]


def test_every_picture_is_right_and_nothing_is_left_running(tmp_path):
    generator = random.Random(int(os.environ.get("KILN_SOAK_SEED", 0)))
    with start_server(tmp_path, tmp_path / "cache") as server:
        expected = server.render(workflow(**WAN)).latent
        for turn in range(int(os.environ.get("KILN_SOAK_FAULTS", 2 * len(FAULTS)))):
            fault, mode = FAULTS[turn % len(FAULTS)], generator.choice(["wait", "background"])
            print(f"turn {turn}: {fault.__name__} under {mode}")
            graph = workflow(**WAN, kiln={"backend": "auto", "mode": mode})
            prompt = server.queue(graph)
            time.sleep(generator.uniform(0, LATEST_MOMENT_S))
            fault(server, generator)
            result = server.wait(prompt)
            if not (fault is cancel_the_prompt and result.error == "interrupted"):
                assert relative_error(result.latent, expected) < TOLERANCE
            assert (
                relative_error(server.render(workflow(**WAN, kiln={"mode": "background"})).latent, expected) < TOLERANCE
            )

            server.post("/kiln/models/cancel?id=/kiln")
            settle(server)
            wait_for(lambda: not survivors(child.pid for child in descendants(server)), timeout=60)
            server.post("/kiln/retry")
            if generator.random() < 0.5:
                server.post("/kiln/cache/clear")
        render_twins(server, **WAN).assert_right_and_compiled()
        assert "Traceback" not in server.log()
