import pytest

from support.servers import start_server


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Without ComfyUI's cache, so that the very same prompt samples again."""
    with start_server(tmp_path_factory.mktemp("examples"), flags=["--cache-none"]) as started:
        yield started
