import importlib.util

import pytest
import torch

collect_ignore_glob = [] if torch.version.cuda and importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture
def card():
    from card.device import Card

    with Card() as card:
        yield card
