import pytest
import torch


@pytest.fixture(scope="session")
def compiler_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("compiler")


@pytest.fixture(autouse=True)
def _like_a_worker(compiler_cache, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(compiler_cache))
    torch.manual_seed(0)
    with torch.no_grad():
        yield
