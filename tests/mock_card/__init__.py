"""A mock RTX 4070, on which a real ComfyUI server runs without `--cpu`. docs/mock-card.md says what it models.

    card = MockCard(tmp_path / "card", size_mb=2048, durations=Durations(kernel_us=20, link_gb_per_s=12))
    with ComfyServer(tmp_path / "server", card=card) as server:
        before = card.counts(server.pid)
        render_twins(server)
        assert (card.counts(server.pid) - before).triton_launches > 0
    assert card.violations() == []

In a test, the `mock_card` fixture takes the same keywords, picks the folder, skips where the mock cannot run, and
fails the test on a violation. Every card has its own memory and counters.

    def test_something(mock_card, tmp_path):
        with ComfyServer(tmp_path, card=mock_card(values=False)) as server:
            ...

While a server runs, `set_durations` and `occupy` change the card, and `counts`, `used_bytes`, `graph_pool_bytes` and
`violations` read it. Code that needs no server runs through `card.call(function, *arguments)`, and any other command
through `card.python`. The test's own process never sees the card.

On the card, `time.perf_counter` and CUDA's events follow the virtual clock. Other clocks are real.
"""

from .build import missing_requirement
from .card import ALLOCATORS, MB, Durations, MockCard
from .state import Counts

__all__ = ["ALLOCATORS", "MB", "Counts", "Durations", "MockCard", "missing_requirement"]
