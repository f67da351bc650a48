import pytest

from comfyui_kiln.store import KERNEL_CHOICES, Store
from store.samples import ROOMY


@pytest.mark.slow
def test_the_route_that_clears_the_cache_takes_the_choices_of_kernels(server):
    store = Store(server.folder / "user" / "__kiln", ROOMY)
    assert store.write_note(KERNEL_CHOICES, "a range", {"kernel": "flash"}, local=True)
    assert "removed" in server.post("/kiln/cache/clear")
    assert store.notes(KERNEL_CHOICES, local=True) == {}
