"""TensorRT's own module, of the edition that is installed."""

import importlib
from typing import Any

from .packages import is_rtx

trt: Any = importlib.import_module("tensorrt_rtx" if is_rtx() else "tensorrt")
