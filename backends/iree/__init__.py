"""IREE, which needs no C++ compiler. `backend.py` is the server's half and `build.py` the worker's."""
