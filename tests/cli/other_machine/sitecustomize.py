"""With this folder as PYTHONPATH, every Python process takes this machine for another."""

import os
import platform

os.environ["COMPUTERNAME"] = "another"
platform.node = lambda: "another"
