"""Another user of a cache: peer.py PLACE FOLDER ACTION ARGUMENT... The cache is FOLDER/cache."""

import importlib
import sys

from support.pack import import_pack

if __name__ == "__main__":
    import_pack()
    importlib.import_module("store.peer_actions").main(*sys.argv[1:])
