"""A clock, a ComfyUI and build requests for the queue's and the planner's tests."""

from comfyui_kiln.backends import Recipe
from comfyui_kiln.runtime.artifacts.history import Circumstances
from comfyui_kiln.runtime.builds.request import Attempt, BuildRequest
from comfyui_kiln.store import Entry, Key

LIMITS = Circumstances(timeout_s=60, stall_s=10, memory_bytes=1000, memory_is_automatic=False, toolchain="g++ 12")
TURN_AFTER_S = 60


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Server:
    def __init__(self):
        self.idle, self.free_bytes, self.texts = True, 1 << 40, []

    def is_idle(self):
        return self.idle

    def free_device_bytes(self, device):
        return self.free_bytes

    def show_on_node(self, node_id, text):
        self.texts.append(text)

    def check_interrupt(self, *_):
        pass

    make_room = empty_device_cache = ask_to_unload_models = check_interrupt


def build(name="Block", *, device="cpu", recipes=("fast", "plain"), **fields):
    call = {"region": name, "device": device, "weights": [], "inputs": []}
    attempts = [Attempt(Key({"region": name}), Recipe(recipe), {}) for recipe in recipes]
    return BuildRequest(name, call, "inductor", {}, LIMITS, attempts, **fields)


def entry(name):
    return Entry(Key({"region": name}), "variant", f"entry of {name}", None, {"handle": {}})
