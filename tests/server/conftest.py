import pytest

from support.injection import copy_cache
from support.servers import NO_ROTATION, start_server
from support.twins import render_twins


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def server(tmp_path_factory, cache):
    """Shared, so that each block is built once. A test must not count on what others have built in it."""
    with start_server(tmp_path_factory.mktemp("server"), cache, env=NO_ROTATION) as started:
        yield started


@pytest.fixture(scope="session")
def cold(tmp_path_factory):
    """A cache with SD 1.5's static Inductor artifacts and nothing else, and the render that built them."""
    folder = tmp_path_factory.mktemp("cold")
    with start_server(folder) as started:
        twins = render_twins(started, options={"shapes": "static"})
        state = started.get("/test/state")
    return folder / "user" / "__kiln", twins, state


@pytest.fixture
def warm_cache(cold, tmp_path):
    return copy_cache(cold[0], tmp_path / "cache")


@pytest.fixture(params=["inductor", pytest.param("iree", marks=pytest.mark.slow)])
def kiln(request):
    """The compile node's widgets."""
    return {"backend": request.param}
