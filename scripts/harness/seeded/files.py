"""Names seeded files and writes them on first use. A file's name says everything that is needed to make it."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from locations import GENERATED

from .catalogue import MODELS, VAES
from .comfy_class import ComfyClass, read_shapes
from .flux import Flux
from .layers import Layout
from .lora import lora_layout
from .unet import UNet
from .writer import DTYPES, PACKINGS, write_safetensors

# Raise the number when a layout or a distribution changes, so that older files are not used.
MODELS_FOLDER = GENERATED / "models-1"
# Each kind of file, and the ComfyUI model folder that holds it.
SUBFOLDERS = {"model": "diffusion_models", "lora": "loras", "controlnet": "controlnet", "vae": "vae"}

_NAME = re.compile(rf"seeded_({'|'.join(SUBFOLDERS)})_([\w-]+)_(\d+)_({'|'.join([*DTYPES, *PACKINGS])})\.safetensors")


class ClassMissingError(ValueError):
    """This ComfyUI lacks a seeded model's class, or some of its arguments."""


@dataclass(frozen=True)
class SeededFile:
    kind: str
    model: str
    seed: int = 0
    dtype: str = "fp16"

    @classmethod
    def from_name(cls, name: str) -> "SeededFile | None":
        match = _NAME.fullmatch(name)
        return cls(match[1], match[2], int(match[3]), match[4]) if match else None

    @property
    def name(self) -> str:
        return f"seeded_{self.kind}_{self.model}_{self.seed}_{self.dtype}.safetensors"

    def ensure(self, models_folder: Path = MODELS_FOLDER) -> Path:
        """The file's path, after writing it if it is not there yet."""
        path = models_folder / SUBFOLDERS[self.kind] / self.name
        if not path.exists() and self.dtype in PACKINGS:
            from .quantised import write_quantised  # It imports torch, which takes seconds.

            write_quantised(path, self._layout(), f"{self.kind}/{self.seed}", self.dtype, self._metadata())
        elif not path.exists():
            write_safetensors(path, self._layout(), f"{self.kind}/{self.seed}", self.dtype, self._metadata())
        return path

    def _metadata(self) -> dict[str, str]:
        architecture = MODELS[self.model].architecture if self.kind == "model" else None
        return architecture.metadata if isinstance(architecture, ComfyClass) else {}

    def _layout(self) -> Layout:
        if self.kind == "vae":
            return _layout_of(VAES[self.model])
        architecture = MODELS[self.model].architecture
        if self.kind == "model":
            return _layout_of(architecture)
        if self.kind == "lora":
            return lora_layout(_layout_of(architecture))
        if not isinstance(architecture, UNet):
            raise ValueError(f"There is no seeded ControlNet for {self.model}: it is not a UNet.")
        return architecture.controlnet_layout()


@functools.cache
def _class_shapes() -> dict[ComfyClass, dict[str, list[int]] | str]:
    architectures = [*(model.architecture for model in MODELS.values()), *VAES.values()]
    return read_shapes([entry for entry in architectures if isinstance(entry, ComfyClass)])


def _layout_of(architecture: UNet | Flux | ComfyClass) -> Layout:
    if not isinstance(architecture, ComfyClass):
        return architecture.layout()
    if isinstance(shapes := _class_shapes()[architecture], str):
        raise ClassMissingError(f"This ComfyUI cannot build {architecture.name}: {shapes}")
    return architecture.layout(shapes)


def model_file(model: str, seed: int = 0, dtype: str | None = None) -> SeededFile:
    """`dtype` is the file's. ComfyUI's flags decide the dtype that it is loaded in."""
    return SeededFile("model", model, seed, dtype or MODELS[model].dtype)
