from dataclasses import dataclass, field

import pytest
import torch

from comfyui_kiln import backends

CPU = torch.device("cpu")
IREE = backends.backend("iree")


class _Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


@dataclass
class Attempt:
    folder: object
    stages: list = field(default_factory=list)

    def build(self, function, inputs, *, symbolic=(), recipe=None, flags=None, target=None, on_stage=None):
        """`symbolic` holds the symbolic axes of the first inputs. The default is the first recipe, with its flags."""
        rung = next(rung for rung in IREE.recipes(CPU, target) if recipe in (None, rung.name))
        shapes = torch.export.ShapesCollection()
        for tensor, axes in zip(inputs, symbolic, strict=False):
            shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
        with torch.no_grad():
            program = torch.export.export(
                _Function(function), tuple(inputs), dynamic_shapes=shapes if symbolic else None, strict=False
            )
            flags = rung.flags if flags is None else flags
            job = backends.Build(program, inputs, rung.name, flags, self.folder, on_stage or self.stages.append, target)
            return backends.builder("iree")(job)

    def program(self, function, inputs, **options):
        return IREE.load(self.folder, self.build(function, inputs, **options), CPU)


@pytest.fixture(scope="session")
def new_attempt(tmp_path_factory):
    for missing in IREE.probe(CPU, "plain"):
        pytest.skip(f"needs {missing.what}: {missing.fix}")
    return lambda: Attempt(tmp_path_factory.mktemp("iree"))


@pytest.fixture
def attempt(new_attempt):
    torch.manual_seed(0)
    return new_attempt()
