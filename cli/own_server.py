"""A ComfyUI that a command starts for itself, under the watchdog, to render workflows for their side effects."""

import contextlib
import json
import os
import socket
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from ..runtime.advice import kiln_command
from ..runtime.failure import KilnError
from ..store import Scratch
from ..watchdog import Child
from .context import FAILED, CommandError, Context
from .workflow_file import Graph

_HOST = "127.0.0.1"
_POLL_S = 0.25
_HEARTBEAT_S = 30
_REQUEST_TIMEOUT_S = 300
_LOG_LINES = 15
# A proxy from the environment could not reach it.
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class PromptError(NamedTuple):
    text: str
    is_kilns: bool


class OwnServer:
    def __init__(self, child: Child, port: int, say: Callable[[str], None]) -> None:
        self._child, self._url, self._say = child, f"http://{_HOST}:{port}", say
        self._reported: set[tuple[str, int | None]] = set()

    def wait_until_ready(self, comfyui: Path) -> None:
        while True:
            try:
                self._request("/kiln/status")
                return
            except urllib.error.HTTPError as error:
                if error.code != HTTPStatus.NOT_FOUND:
                    raise CommandError(f"Kiln does not start in this ComfyUI:\n{self._log_tail()}", FAILED) from error
                install = kiln_command("install", comfyui)
                raise CommandError(f"This ComfyUI has not loaded Kiln. Run `{install}`.") from error
            except OSError:
                continue

    def status(self) -> dict[str, Any]:
        """Kiln's status. Jobs that have ended since the last call are printed, and long ones now and then."""
        status: dict[str, Any] = self._request("/kiln/status")
        for job in status["jobs"]:
            beat = int(job["elapsed_s"] // _HEARTBEAT_S) if job["state"] == "running" else None
            if (beat or job["state"] in ("done", "failed")) and (job["id"], beat) not in self._reported:
                self._reported.add((job["id"], beat))
                self._say(f"  {job['region']}, {job['backend']} ({job['recipe'] or job['stage']}): {_outcome(job)}")
        return status

    def output_types(self, class_type: str) -> list[Any]:
        """Empty for a class that it lacks. The prompt's refusal then names that."""
        described = self._request(f"/object_info/{urllib.parse.quote(class_type, safe='')}")
        return list(described.get(class_type, {}).get("output", ()))

    def render(self, graph: Graph) -> PromptError | None:
        """Returns when the prompt and every build have ended: with the prompt's error, if it had one."""
        try:
            queued = self._request("/prompt", {"prompt": graph})
        except urllib.error.HTTPError as error:
            raise CommandError(f"ComfyUI refused the workflow: {_refusal(json.load(error))}") from error
        if queued["node_errors"]:
            raise CommandError(f"ComfyUI refused a part of the workflow: {_refusal(queued)}")
        while True:
            history = self._request(f"/history/{queued['prompt_id']}").get(queued["prompt_id"])
            is_building = any(job["state"] in ("queued", "running") for job in self.status()["jobs"])
            if history and not is_building:
                break
            time.sleep(_POLL_S)
        for event, details in history["status"]["messages"]:
            if event == "execution_error":
                text = f"{details['node_type']}: {details['exception_message'].strip()}"
                return PromptError(text, details["exception_type"].endswith(KilnError.__name__))
        return None

    def _request(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, {"Content-Type": "application/json"})
        try:
            with _http.open(request, timeout=_REQUEST_TIMEOUT_S) as response:
                return json.load(response)
        except OSError as error:
            # A dying server closes its port a moment before it is seen to be gone.
            time.sleep(_POLL_S)
            if self._child.alive:
                raise
            message = f"ComfyUI stopped. Its own flags, such as --cpu, go after --. Its log ends:\n{self._log_tail()}"
            raise CommandError(message, FAILED) from error

    def _log_tail(self) -> str:
        return "\n".join(self._child.log_text().splitlines()[-_LOG_LINES:])


def _outcome(job: dict[str, Any]) -> str:
    """Without the failure's advice, since the next recipe may well succeed."""
    if job["state"] == "running":
        return f"still at {job['pass'] or job['stage']} after {job['elapsed_s']:.0f} s"
    if (failure := job["failure"]) is None:
        return f"done in {job['elapsed_s']:.0f} s"
    reproducer = f"\n    Reproducer: {failure['reproducer']}" if failure["reproducer"] else ""
    return f"failed ({failure['kind']}): {failure['cause']}{reproducer}"


def _refusal(answer: dict[str, Any]) -> str:
    lines = [
        f"{node['class_type']}: {error['message']}: {error['details']}"
        for node in (answer.get("node_errors") or {}).values()
        for error in node["errors"]
    ]
    return "; ".join(lines) or str(answer["error"]["message"])


@contextlib.contextmanager
def own_server(context: Context, flags: Sequence[str], environment: Mapping[str, str]) -> Iterator[OwnServer]:
    """Its outputs, temporary files and database are its own, so that it can run beside the real server."""
    comfyui = context.require_comfyui()
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        port = probe.getsockname()[1]
    with Scratch(context.temp) as scratch:
        command = [sys.executable, *(["-s"] if sys.flags.no_user_site else []), str(comfyui / "main.py"), *flags]
        command += ["--listen", _HOST, "--port", str(port)]
        command += ["--output-directory", str(scratch.path), "--temp-directory", str(scratch.path)]
        command += ["--database-url", "sqlite:///:memory:", "--disable-auto-launch", "--disable-api-nodes"]
        context.say(f"Starting ComfyUI in {comfyui}")
        with Child(command, log_path=scratch.path / "server.log", env={**os.environ, **environment}) as child:
            server = OwnServer(child, port, context.say)
            server.wait_until_ready(comfyui)
            yield server
