"""Makes ComfyUI importable in the test process."""

import atexit
import functools
import shutil
import sys
import tempfile

from locations import comfyui_path


@functools.cache
def import_comfyui():
    """Call before importing any of ComfyUI's modules: they read its arguments as they load. Returns its folder."""
    folder = comfyui_path()
    sys.path.insert(0, str(folder))
    # Nothing may be written into the install.
    sys.dont_write_bytecode = True
    base_directory = tempfile.mkdtemp(prefix="comfyui-")
    atexit.register(shutil.rmtree, base_directory, ignore_errors=True)

    from comfy.cli_args import args

    args.cpu = True
    args.base_directory = base_directory
    return folder
