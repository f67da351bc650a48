import itertools
import os
import re

import pytest

from mock_card import MockCard, missing_requirement
from support.pack import import_pack

import_pack()
# The tolerances are those of fp32, and NVIDIA's libraries would round the factors of a convolution to 10 bits.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")

_LONGEST_GROUPS = ("server", "models", "mock_card", "card", "gpu_check", "cli", "browser", "tensorrt")
# By a pattern for their ids, why tests cannot run with --card.
_NOT_ON_MOCK_CARD = {
    r"own_weights\[other_network|copies_block": "a deep copy of paged layers ends the server, without Kiln too",
    r"a_network_that_is_no_module": "dynamic VRAM cannot unload such a network, without Kiln too",
    r"share_a_weight|followed\[weight\]": "dynamic VRAM ignores a weight that is assigned to a paged layer",
    r"iree|test_(a_flag_that_fails|auto_times|auto_waits|a_failure_in_the_background)": "the mock card cannot run IREE",
    r"test_compiler_faults\.py": "a build for the card calls neither IREE nor the C++ compiler that fails here",
    r"aotinductor_recipe": "that recipe needs the CUDA Toolkit",
    r"another_node_has_compiled|for_cores_compile_node": "torch.compile fails on these models in ComfyUI's own code",
    r"when_real_steps_get_slower": "a sleep does not move the card's clock",
    r"never_finds_the_device_free": "it has a CPU play a full card",
    r"8_bit_attention_is_used_only": "on a card, comfy-kitchen's kernel comes before the test's SageAttention",
}
# Each card that a test made, and how many of its violations have failed a test.
_violations_seen = {}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that do not fit the default run")
    parser.addoption("--card", action="store_true", help="give every server a mock card of its own")


def pytest_configure(config):
    # pytest-xdist registers it too, but need not be installed.
    config.addinivalue_line("markers", "xdist_group: runs in one process with the other tests of its group")
    if config.getoption("--card"):
        from harness import give_every_server_a_card

        if reason := missing_requirement():
            raise pytest.UsageError(f"--card: {reason}")
        give_every_server_a_card(_watched_card)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    groups = {}
    for item in items:
        # Tests that share a server or a cache run in one process, which then builds each block once.
        folder = item.path.parent.name
        is_shared = folder in ("models", "card") or (folder == "server" and "cache" in item.fixturenames)
        groups[item] = folder if is_shared else f"{folder}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(groups[item]))
        for pattern, reason in _NOT_ON_MOCK_CARD.items():
            if config.getoption("--card") and re.search(pattern, item.nodeid):
                item.add_marker(pytest.mark.skip(reason=reason))
    # A long group that started last would leave the other process idle.
    items.sort(key=lambda item: not groups[item].startswith(_LONGEST_GROUPS))
    if not config.getoption("--slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session", autouse=True)
def _shared_intermediates(tmp_path_factory):
    """Otherwise each of the suite's many workers would compile the same header and kernel library."""
    os.environ.setdefault("KILN_INTERMEDIATES", str(tmp_path_factory.mktemp("intermediates")))


@pytest.fixture(scope="session")
def models_folder():
    """The folder of seeded files that every server shares. It outlives the run, so each file is written once."""
    from harness import MODELS_FOLDER

    MODELS_FOLDER.mkdir(parents=True, exist_ok=True)
    return MODELS_FOLDER


@pytest.fixture(scope="session")
def comfyui():
    """Makes ComfyUI importable in this process, and gives its folder."""
    from support.comfy import import_comfyui

    return import_comfyui()


def _watched_card(folder, **settings):
    # A restarted server must not wipe out what its last card saw.
    unused = next(path for index in itertools.count() if not (path := folder / str(index)).exists())
    card = MockCard(unused, **settings)
    _violations_seen[card] = 0
    return card


@pytest.fixture(autouse=True)
def _no_card_violations():
    yield
    new = []
    for card, seen in _violations_seen.items():
        violations = card.violations()
        new += violations[seen:]
        _violations_seen[card] = len(violations)
    assert not new, "a rule of the mock card was broken, and the server's log has the stack"


@pytest.fixture(scope="session")
def mock_card(tmp_path_factory):
    """Makes a `MockCard` from its keywords. A violation on that card fails the test in which it happens."""
    if reason := missing_requirement():
        pytest.skip(reason)
    return lambda **settings: _watched_card(tmp_path_factory.mktemp("card"), **settings)
