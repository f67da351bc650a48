import pytest
import torch

from comfyui_kiln import backends

DEVICES = [torch.device("cpu"), *([torch.device("cuda", 0)] if torch.cuda.is_available() else [])]


@pytest.fixture(scope="module", params=DEVICES, ids=str)
def device(request):
    return request.param


@pytest.fixture(scope="module", params=backends.NAMES)
def backend_name(request):
    return request.param


@pytest.fixture(scope="module")
def recipes(backend_name, device):
    """The rungs that can be built here. Without one, the test is skipped with the backend's own reason."""
    backend = backends.backend(backend_name)
    try:
        ladder = backend.recipes(device)
    except backends.UnsupportedError as reason:
        pytest.skip(str(reason))
    missing = [backend.probe(device, recipe.name) for recipe in ladder]
    if all(missing):
        pytest.skip("; ".join(f"{backend_name} needs {item.what}: {item.fix}" for item in missing[-1]))
    return [recipe for recipe, lacks in zip(ladder, missing, strict=True) if not lacks]
