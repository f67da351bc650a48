"""A real ComfyUI server, driven through its API."""

import contextlib
import math
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Mapping, Sequence
from json import dumps, loads
from pathlib import Path
from typing import Any

import psutil
from safetensors.numpy import load_file

from .events import Event, EventLog
from .graphs import Graph
from .hardware import Card, has_gpu, new_card
from .launch import HOST, free_port, install_packs, start_comfyui
from .results import Result
from .seeded import MODELS_FOLDER, SeededFile

START_TIMEOUT_S = 300
REQUEST_TIMEOUT_S = 120
RENDER_TIMEOUT_S = 1800

# A proxy from the environment could not reach a local server.
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerError(RuntimeError):
    """The server refused a request, or is gone."""


class ComfyServer:
    """Starts at once and keeps its files in `folder`. A second server on the same folder is a restart."""

    def __init__(
        self,
        folder: Path,
        *,
        flags: Sequence[str] = (),
        env: Mapping[str, str | Path] | None = None,
        kiln: bool = True,
        extra_packs: Sequence[Path] = (),
        models: Path = MODELS_FOLDER,
        python: Sequence[str] = (sys.executable,),
        card: Card | None = None,
    ) -> None:
        self.folder = folder.resolve()
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        self._models = models.resolve()
        self._log = self.folder / "server.log"
        self._client_id = uuid.uuid4().hex
        self._descendants: list[psutil.Process] = []
        install_packs(self.folder, kiln=kiln, extra_packs=extra_packs)
        variables = {name: str(value) for name, value in (env or {}).items()}
        self.card = card or new_card(self.folder / "card")
        if self.card:
            python = self.card.python
        elif not has_gpu():
            flags = ["--cpu", *flags]
        self._process = start_comfyui(python, self.folder, self.port, self._models, flags, variables, self._log)
        try:
            self._wait_until_listening()
            self._events = EventLog(f"{self.url}/ws?clientId={self._client_id}")
        except BaseException:
            self.stop()
            raise

    def __enter__(self) -> "ComfyServer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        return self._process.pid

    def log(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")

    def log_tail(self) -> str:
        return "\n".join(self.log().splitlines()[-40:])

    def events(self) -> list[Event]:
        """Every websocket message so far, as {"type", "data"}. A binary one has the type "binary" and holds bytes."""
        return self._events.snapshot()

    def get(self, path: str) -> Any:
        """The decoded answer if it is JSON, else its bytes."""
        return self._request(urllib.request.Request(self.url + path))

    def post(self, path: str, json: Any = None) -> Any:
        body = dumps({} if json is None else json).encode()
        return self._request(urllib.request.Request(self.url + path, body, {"Content-Type": "application/json"}))

    def status(self) -> dict[str, Any]:
        return dict(self.get("/kiln/status"))

    def peak_memory(self) -> dict[str, int]:
        """The most bytes that the server's own process has held, on the "host" and on the "device"."""
        return dict(self.get("/harness/memory"))

    def write_seeded_files(self, graph: Graph) -> None:
        for node in graph.values():
            for value in node["inputs"].values():
                if isinstance(value, str) and (file := SeededFile.from_name(value)):
                    file.ensure(self._models)

    def queue(self, graph: Graph) -> str:
        """Write any seeded file that the graph names, then queue it. Returns the prompt's id."""
        self.write_seeded_files(graph)
        answer = self.post("/prompt", {"prompt": graph, "client_id": self._client_id})
        # ComfyUI accepts a graph with one valid output, and would silently skip the other branches.
        if answer["node_errors"]:
            raise ServerError(f"Part of the graph is invalid: {answer['node_errors']}")
        return str(answer["prompt_id"])

    def finished(self, prompt_id: str, timeout: float = 0) -> bool:
        """Whether the prompt ends within `timeout` seconds. Makes no request, so timings are not disturbed."""
        if self._events.wait_for_prompt(prompt_id, timeout):
            return True
        self._require_alive()
        return False

    def wait(self, prompt_id: str, timeout: float | None = RENDER_TIMEOUT_S) -> Result:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self.finished(prompt_id, timeout=0.25):
            if time.monotonic() > deadline:
                raise TimeoutError(f"The prompt did not end within {timeout} s.\n{self.log_tail()}")
        history = self.get(f"/history/{prompt_id}")[prompt_id]
        latents = {
            node_id: load_file(self.output_path(output["latents"][0]))["latent_tensor"]
            for node_id, output in history["outputs"].items()
            if "latents" in output
        }
        return Result(history, latents, self.get(f"/harness/steps/{prompt_id}"))

    def render(self, graph: Graph, timeout: float | None = RENDER_TIMEOUT_S) -> Result:
        return self.wait(self.queue(graph), timeout)

    def output_path(self, saved: Mapping[str, str]) -> Path:
        """Where a file that is listed in a history's outputs lies."""
        return self.folder / saved["type"] / saved["subfolder"] / saved["filename"]

    def interrupt(self) -> None:
        """Press Cancel."""
        self.post("/interrupt")

    def kill(self) -> None:
        """Kill the server alone, as a crash would. What it started is left for a test to look at, until `stop`."""
        self._note_descendants()
        self._process.kill()
        self._process.wait()

    def stop(self) -> None:
        """End the server and everything that it started."""
        self._note_descendants()
        self._process.terminate()
        try:
            self._process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            self.kill()
        while self._descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._descendants.pop().kill()

    def _note_descendants(self) -> None:
        if self._process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._descendants += psutil.Process(self.pid).children(recursive=True)

    def _wait_until_listening(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while time.monotonic() < deadline:
            self._require_alive()
            with contextlib.suppress(OSError), socket.create_connection((HOST, self.port), timeout=1):
                return
            time.sleep(0.05)
        raise TimeoutError(f"ComfyUI did not start within {START_TIMEOUT_S} s.\n{self.log_tail()}")

    def _require_alive(self) -> None:
        if self._process.poll() is not None:
            raise ServerError(f"ComfyUI exited with code {self._process.returncode}.\n{self.log_tail()}")

    def _request(self, request: urllib.request.Request) -> Any:
        try:
            with _http.open(request, timeout=REQUEST_TIMEOUT_S) as response:
                body = response.read()
                return loads(body) if response.headers.get_content_type() == "application/json" else body
        except urllib.error.HTTPError as error:
            answer = error.read().decode(errors="replace")
            raise ServerError(f"{request.selector} answered {error.code}: {answer}\n{self.log_tail()}") from error
