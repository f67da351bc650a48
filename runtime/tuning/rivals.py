"""Tries other backends and code for exact sizes: first on the heaviest block, and then on all if it wins there."""

from collections.abc import Sequence

from ..planning.plan import Settled


def try_rivals(plans: Sequence[Settled], *, on_all: bool = False) -> None:
    """`plans` are those of a run that has ended, the one with the most work first."""
    if any(plan.awaited is not None for plan in plans):
        return
    contested = [plan for plan in plans if plan.rivals]
    for name, has_won in contested[0].rivals.items() if contested else ():
        if has_won() or on_all:
            for plan in contested[1:]:
                if name in plan.rivals:
                    plan.rivals[name]()
