"""Checkpoints with random weights that ComfyUI's own loaders accept."""

from .catalogue import MODELS
from .files import MODELS_FOLDER, SUBFOLDERS, ClassMissingError, SeededFile, model_file
from .model import Sizes

__all__ = ["MODELS", "MODELS_FOLDER", "SUBFOLDERS", "ClassMissingError", "SeededFile", "Sizes", "model_file"]
