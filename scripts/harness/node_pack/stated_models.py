"""Lets ComfyUI's own loaders take a seeded file that is smaller than their detection allows.

Detection fixes the width or depth of many families. Such a file states its class in `comfy.supported_models`, and
that class's arguments, in its metadata. Only detection is replaced, and only for these files.
"""

import json
from typing import Any

import comfy.model_detection
import comfy.supported_models

_detect = comfy.model_detection.model_config_from_unet


def install_stated_models() -> None:
    comfy.model_detection.model_config_from_unet = _stated_or_detected


def _stated_or_detected(*arguments: Any, **keywords: Any) -> Any:
    metadata = keywords.get("metadata") or {}
    if "harness_class" not in metadata:
        return _detect(*arguments, **keywords)
    stated = json.loads(metadata["harness_arguments"])
    config = getattr(comfy.supported_models, metadata["harness_class"])(stated)
    # Some classes put their published sizes over what they are given.
    config.unet_config.update(stated)
    return config
