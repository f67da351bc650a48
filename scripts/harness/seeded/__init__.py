"""Checkpoints with random weights that ComfyUI's own loaders accept."""

from .catalogue import MODELS
from .files import MODELS_FOLDER, SUBFOLDERS, SeededFile, model_file

__all__ = ["MODELS", "MODELS_FOLDER", "SUBFOLDERS", "SeededFile", "model_file"]
