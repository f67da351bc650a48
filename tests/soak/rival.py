"""A second server: rival.py PLACE FOLDER NAME [STEP] obtains an artifact, or dies at that step of publishing it."""

import sys
from pathlib import Path

from support.pack import import_pack


def main(place, folder, name, fatal_step=None):
    import_pack()
    from soak.server import obtain, open_store
    from store.samples import key_of, publish
    from store.stand_ins import die_at_step, move_to

    move_to(place)
    folder = Path(folder)
    print("ready", flush=True)
    if fatal_step is None:
        print(obtain(folder, name))
        return
    store = open_store(folder)
    die_at_step(int(fatal_step))
    with store.claim(key_of(name)):
        publish(store, folder / "sources", name)


if __name__ == "__main__":
    main(*sys.argv[1:])
