"""After a run under `auto`, tries what might be faster still: first on the heaviest block, then on all if it wins."""

from collections.abc import Sequence

from .tally import Tally


def try_rivals(tallies: Sequence[Tally], *, on_all: bool = False) -> None:
    if any(tally.plan.awaited is not None for tally in tallies):
        return
    contested = sorted((each for each in tallies if each.plan.rivals), key=_work, reverse=True)
    for name, has_won in contested[0].plan.rivals.items() if contested else ():
        if has_won() or on_all:
            for tally in contested[1:]:
                if name in tally.plan.rivals:
                    tally.plan.rivals[name]()


def _work(tally: Tally) -> int:
    return tally.flops * (tally.compiled_calls + tally.eager_calls)
