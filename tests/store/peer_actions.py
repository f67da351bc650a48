"""What peer.py can do. Each action's result is printed as JSON."""

import json
import os
import sys
import time
from pathlib import Path

from comfyui_kiln.store import Scratch, Store, StoreError
from store.samples import ROOMY, files_of, hits, key_of, leftovers, publish, write_files
from store.stand_ins import die_at_step, move_to, obey_permissions
from watchdog.processes import PATIENCE_S, wait_until


def open_store(folder, claim_timeout_s=PATIENCE_S):
    return Store(folder / "cache", ROOMY, claim_timeout_s=float(claim_timeout_s))


def await_release():
    print("ready", flush=True)
    sys.stdin.read()


def build_missing(folder, *names):
    store, built = open_store(folder), []
    await_release()
    for name in names:
        with wait_until(lambda name=name: store.claim(key_of(name))):
            if not hits(store, name):
                time.sleep(0.02)
                publish(store, folder, name)
                built.append(name)
        assert hits(store, name) == [name]
    return built


def hold_claim(folder, name, claim_timeout_s):
    with open_store(folder, claim_timeout_s).claim(key_of(name)) as claim:
        await_release()
        return claim.held


def gets_claim_in_time(folder, name):
    obey_permissions()
    store = open_store(folder, claim_timeout_s=0.05)
    for _ in range(20):
        if store.claim(key_of(name)) is not None:
            return True
        time.sleep(0.05)
    return False


def hold_scratch(folder):
    with Scratch(folder / "scratch") as scratch:
        write_files(scratch.path, files_of("draft"))
        await_release()


def keep_replacing(folder, name, times):
    store = open_store(folder)
    for count in range(int(times)):
        publish(store, folder, name, content=f"{os.getpid()}-{count}")
        store.write_note("timing", name, {"count": count, "again": count}, local=False)


def write_note(folder, name):
    store = open_store(folder)
    return [store.write_note("failure", name, {"local": local}, local=local) for local in (False, True)]


def die_at_each_step(folder, earlier_content):
    """Leave one cache for each step of a claim and a publish, and one more where the writer lived."""
    source = write_files(folder / "source", files_of("new"))
    for step in range(1000):
        store = open_store(folder / str(step))
        if earlier_content:
            publish(store, folder, "block", content=earlier_content)
        if (writer := os.fork()) == 0:
            die_at_step(step)
            with store.claim(key_of("block")):
                store.publish(key_of("block"), "any", source, {"content": "new", "size": 3000})
            sys.setprofile(None)
            os._exit(0)
        if not os.WIFSIGNALED(os.waitpid(writer, 0)[1]):
            return step + 1
    raise AssertionError("the writer never got to its end")


def try_everything(folder):
    obey_permissions()
    store = open_store(folder)
    store.sweep()
    store.remove(store.lookup(key_of("intact"))[0])
    store.delete_note("timing", "kept", local=False)
    with store.claim(key_of("new")) as claim:
        return {
            "hits": [hits(store, name) for name in ("intact", "damaged")],
            "note": store.read_note("timing", "kept", local=False),
            "wrote note": store.write_note("timing", "new", {}, local=False),
            "writable": store.writable(),
            "claim recorded": claim.held,
            "refusal": refusal(store, folder, "new"),
        }


def overfill(folder):
    store = open_store(folder)
    publish(store, folder, "small")
    refused = refusal(store, folder, "large", size=2**21)
    publish(store, folder, "later")
    found = [hits(store, name) for name in ("small", "large", "later")]
    return {"refusal": refused, "hits": found, "leftovers": len(leftovers(store.root))}


def refusal(store, folder, name, **options):
    try:
        publish(store, folder, name, **options)
    except StoreError as error:
        return {"disk_full": error.disk_full, "names the cache": str(store.root) in str(error)}
    return None


def main(place, folder, action, *arguments):
    move_to(place)
    print(json.dumps(globals()[action](Path(folder), *arguments)))
