import json
import subprocess
import sys

import pytest

from comfyui_kiln.store import Store
from store.samples import ROOMY
from watchdog.processes import ENVIRONMENT, PATIENCE_S, TESTS


class Peer(subprocess.Popen):
    def await_ready(self):
        assert self.stdout.readline() == "ready\n"
        return self

    def result(self):
        """Let the peer go on, and wait for what it has to say."""
        self.stdin.close()
        assert self.wait(PATIENCE_S) == 0
        return json.loads(self.stdout.read())

    def die(self):
        self.kill()
        self.wait()


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "cache", ROOMY)


@pytest.fixture
def peer(tmp_path):
    """Starts another process on the same cache."""
    peers = []

    def start(action, *arguments, place="here", wrap=list):
        command = [sys.executable, str(TESTS / "store" / "peer.py"), place, str(tmp_path), action, *arguments]
        peers.append(Peer(wrap(command), env=ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return peers[-1]

    yield start
    for process in peers:
        with process:
            process.kill()
