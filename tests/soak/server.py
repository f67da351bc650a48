"""What a server does to get an artifact. The soak calls it in its own process and in others."""

import time

from comfyui_kiln.store import Scratch, Store, StoreError
from comfyui_kiln.watchdog import Limits
from store.samples import key_of
from support.supervised import run
from watchdog.processes import ENVIRONMENT, PATIENCE_S, compiler, wait_until

# About four entries, so that eviction runs throughout.
CACHE_BYTES = 15_000
GENEROUS = Limits(PATIENCE_S, 2**32, PATIENCE_S)


def open_store(folder):
    return Store(folder / "cache", CACHE_BYTES, claim_timeout_s=2)


def obtain(folder, name, *, steps=(), limits=GENEROUS, cancel_at=float("inf"), program=None):
    """Returns "hit", "refused" by the store, or the kind of the build's outcome."""
    store, key = open_store(folder), key_of(name)
    with wait_until(lambda: store.claim(key)):
        if store.lookup(key):
            return "hit"
        with Scratch(folder / "scratch") as scratch:
            outcome = run(
                program or compiler(folder, "daemon=helper", f"emit={name}", *steps),
                log_path=scratch.path / "log",
                limits=limits,
                env=ENVIRONMENT,
                cwd=scratch.path,
                cancelled=lambda: time.monotonic() > cancel_at,
            )
            if outcome.kind == "done":
                try:
                    store.publish(key, "any", scratch.path / "out", {"content": name, "size": 3000})
                except StoreError:
                    return "refused"
            return outcome.kind
