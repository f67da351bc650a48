"""The demo: one server renders the same workflow without Kiln's node and with it."""

import json
import shutil
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from locations import GENERATED

from .graphs import PLAIN, Graph, checkpoint_workflow, workflow
from .hardware import hardware_name
from .photo import lacks_weights, photo_pixels, psnr, round_trip
from .results import RenderError, Result, compiled_share, job_failures, relative_error
from .server import ComfyServer, ServerError

DEMO_FOLDER = GENERATED / "demo"
_SIDE_BY_SIDE = DEMO_FOLDER / "photo.png"
# With on_failure=error a failed build ends the demo, instead of timing ComfyUI against itself.
KILN = {"backend": "inductor", "mode": "wait", "on_failure": "error"}


def run_demo(checkpoint: Path | None, prompt: str, size: int, steps: int, cfg: float) -> None:
    with tempfile.TemporaryDirectory(prefix="kiln-demo-") as scratch:
        # ComfyUI's fastest attention without extra packages, so that the comparison is fair.
        flags = ["--use-pytorch-cross-attention"]
        if checkpoint:
            model_paths = Path(scratch, "checkpoint_paths.yaml")
            model_paths.write_text(json.dumps({"demo": {"checkpoints": str(checkpoint.absolute().parent)}}))
            flags += ["--extra-model-paths-config", str(model_paths)]
            graph = partial(checkpoint_workflow, checkpoint.name, prompt, size=size, cfg=cfg)
            print(f"Model: {checkpoint}")
        else:
            graph = partial(workflow, "sd15", size=size, cfg=cfg)
            print("Model: SD 1.5 at reduced depth. Its weights are seeded, not trained, so it draws only noise.")
            print("Pass --checkpoint FILE to use your own.")
        print(f"Starting ComfyUI on {hardware_name()} ...", flush=True)
        try:
            with ComfyServer(Path(scratch), flags=flags, env={"KILN_CACHE_DIR": DEMO_FOLDER / "cache"}) as server:
                _compare(server, graph, steps)
                if not checkpoint:
                    _compare_photo(server)
        except (RenderError, ServerError) as error:
            raise SystemExit(f"The demo failed: {error}") from error


def _compare(server: ComfyServer, graph: Callable[..., Graph], steps: int) -> None:
    # Each side first renders one untimed step, which loads the model or builds and verifies the artifacts.
    print("Rendering without Kiln ...", flush=True)
    server.render(graph(steps=1), timeout=None).checked()
    eager = server.render(graph(steps=steps), timeout=None).checked()
    print("Compiling, which takes a few minutes the first time ...", flush=True)
    server.render(graph(steps=1, kiln=KILN), timeout=None).checked()
    built = server.status()
    print("Rendering with Kiln ...", flush=True)
    compiled = server.render(graph(steps=steps, kiln=KILN), timeout=None).checked()

    status = server.status()
    share = compiled_share(status, built)
    if share == 0:
        raise RenderError("\n".join(["No compiled code ran.", *job_failures(status), server.log_tail()]))
    eager_seconds, kiln_seconds = statistics.median(eager.step_seconds), statistics.median(compiled.step_seconds)
    print(f"\nWithout Kiln  {eager_seconds:.3f} s per step")
    print(f"With Kiln     {kiln_seconds:.3f} s per step, {eager_seconds / kiln_seconds:.2f} times the speed")
    print(f"Difference    {relative_error(compiled.latent, eager.latent):.1e} (relative L2 of the final latent)")
    print(f"Compiled      {share:.1%} of region calls")
    print(f"Artifacts     {status['compiles']} built, {status['cache_hits']} from the cache")
    _keep_picture(server, eager, "without-kiln.png")
    _keep_picture(server, compiled, "with-kiln.png")


def _compare_photo(server: ComfyServer) -> None:
    print("\nTaking a photo through the trained SD VAE, which is a download of 335 MB the first time ...", flush=True)
    before = server.status()
    result = server.render(round_trip(server, KILN), timeout=None)
    if lacks_weights(result):
        print("The model hub cannot be reached, so this part is left out.")
        return
    compiled, eager = result.checked().latent, result.latents[PLAIN]
    if not compiled_share(server.status(), before):
        raise RenderError("No compiled code ran in the VAE.")
    print(f"Without Kiln  {psnr(eager, photo_pixels()):.2f} dB against the photo")
    print(
        f"With Kiln     {psnr(compiled, photo_pixels()):.2f} dB, and {psnr(compiled, eager):.0f} dB against the above"
    )
    DEMO_FOLDER.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.round(255 * np.hstack([eager[0], compiled[0]])).astype(np.uint8)).save(_SIDE_BY_SIDE)
    print(f"Picture       {_SIDE_BY_SIDE} (Kiln's is on the right)")


def _keep_picture(server: ComfyServer, result: Result, name: str) -> None:
    if picture := result.history["outputs"].get("picture"):
        DEMO_FOLDER.mkdir(parents=True, exist_ok=True)
        shutil.copy(server.output_path(picture["images"][0]), DEMO_FOLDER / name)
        print(f"Picture       {DEMO_FOLDER / name}")
