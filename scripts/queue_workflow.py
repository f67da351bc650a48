"""Queue a workflow through ComfyUI's API, wait for it, and print Kiln's report. Standard library only."""

import argparse
import json
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

LARGEST_MB = 128


def call(url: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise SystemExit(f"{url} answered {error.code}: {error.read().decode(errors='replace')}") from error
    except OSError as error:
        raise SystemExit(f"{url} does not answer: {error}") from error


def read_graph(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > LARGEST_MB << 20:
            raise SystemExit(f"{path} is larger than the limit of {LARGEST_MB} MB.")
        graph = json.loads(path.read_bytes())
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} cannot be read: save it as UTF-8.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise SystemExit(f"{path} cannot be read: {error}") from error
    if not isinstance(graph, dict) or "nodes" in graph:
        raise SystemExit(f"{path} is not in the API's format. In ComfyUI, choose Export (API) in the File menu.")
    return graph


def render(server: str, graph: dict[str, Any]) -> Any:
    """The prompt's history, once it has ended."""
    queued = call(f"{server}/prompt", {"prompt": graph})
    if queued["node_errors"]:
        raise SystemExit(f"ComfyUI skips a part of the workflow: {queued['node_errors']}")
    prompt_id = queued["prompt_id"]
    while True:
        # The queue is read first, as a prompt moves from there to the history.
        queue = call(f"{server}/queue")
        if history := call(f"{server}/history/{prompt_id}").get(prompt_id):
            return history
        if all(item[1] != prompt_id for item in queue["queue_running"] + queue["queue_pending"]):
            raise SystemExit("The prompt was deleted from the queue.")
        time.sleep(0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workflow", type=Path, help="in the API's format, such as workflows/api/kiln_sd15.json")
    parser.add_argument("--server", default="http://127.0.0.1:8188", help="default: %(default)s")
    options = parser.parse_args()
    server, graph = options.server.rstrip("/"), read_graph(options.workflow)

    history = render(server, graph)
    if history["status"]["status_str"] != "success":
        event, details = history["status"]["messages"][-1]
        raise SystemExit(f"{details['node_type']}: {details.get('exception_message', event)}")
    for node_id, output in history["outputs"].items():
        if graph.get(node_id, {}).get("class_type") in ("KilnReport", "KilnBenchmark"):
            print(output["text"][0], end="\n\n")
    status = call(f"{server}/kiln/status")
    print(f"Since the server started: {status['compiles']} built, {status['calls']['compiled']} compiled calls.")


if __name__ == "__main__":
    main()
