"""A clock, a ComfyUI and build requests for the queue's and the planner's tests."""

from comfyui_kiln.backends import Recipe
from comfyui_kiln.runtime.artifacts.history import Circumstances
from comfyui_kiln.runtime.builds.kinds import Attempt, BuildRequest
from comfyui_kiln.store import Entry, Key

LIMITS = Circumstances(timeout_s=60, stall_s=10, memory_bytes=1000, memory_is_automatic=False, toolchain="g++ 12")
TURN_AFTER_S = 60
TRIAL = {"shapes": [], "trial_bytes": 1 << 29, "timing_bytes": 3 << 30, "input_bytes": 1}


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Server:
    def __init__(self):
        self.idle, self.free_bytes, self.texts, self.unloads = True, 1 << 40, [], []

    def is_idle(self):
        return self.idle

    def free_device_bytes(self, device):
        return self.free_bytes

    def show_on_node(self, node_id, text):
        self.texts.append(text)

    def check_interrupt(self, *_):
        pass

    def make_room(self, device, size):
        self.unloads.append(size)

    def ask_to_unload_models(self):
        self.unloads.append("all")

    empty_device_cache = check_interrupt


def build(name="Block", *, device="cpu", recipes=("fast", "plain"), without_card=False, limits=LIMITS, **fields):
    """`without_card` is for the first recipe."""
    call = {"region": name, "device": device, "weights": [], "inputs": []}
    attempts = [Attempt(Key({"region": name}), Recipe(recipe), {}) for recipe in recipes]
    if without_card:
        attempts[0].task.update(card={}, target=None)
    return BuildRequest(name, call, "inductor", {}, limits, attempts, **fields)


def entry(name, **meta):
    return Entry(Key({"region": name}), "variant", f"entry of {name}", None, {"handle": {}, **meta})
