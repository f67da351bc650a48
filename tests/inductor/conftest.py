import pytest
import torch


@pytest.fixture(scope="session")
def compiler_cache(tmp_path_factory):
    """Empty at first, like a worker's. Its name has a space, as many users' folders do."""
    return tmp_path_factory.mktemp("compiler cache")


@pytest.fixture(autouse=True)
def _like_a_worker(compiler_cache, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(compiler_cache))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(compiler_cache / "triton"))
    torch.manual_seed(0)
    with torch.no_grad():
        yield
