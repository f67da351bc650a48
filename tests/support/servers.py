"""What the tests of whole servers share."""

from pathlib import Path

from harness import ComfyServer

PATCH_NODES = Path(__file__).parent / "patch_nodes.py"
# A GPU would otherwise compute in fp16, and the tolerances are those of fp32.
FP32 = ["--fp32-unet"]
# A comparison in rotation comes when enough time has passed, and its step is not replayed.
NO_ROTATION = {"KILN_CHECK_PERCENT": "0"}


def start_server(folder, cache=None, *, flags=(), env=None, **settings):
    env = {**({"KILN_CACHE_DIR": cache} if cache else {}), **(env or {})}
    return ComfyServer(folder, flags=[*FP32, *flags], env=env, extra_packs=[PATCH_NODES], **settings)


def patch(kind, strength=0.5):
    return "TestPatch", {"kind": kind, "strength": strength}


def warnings(server):
    return [line for line in server.log().splitlines() if "Kiln: " in line and " failed with " in line]
