"""The tests' mock card, for the benchmarks that run without a real one."""

import sys

from locations import PACK_ROOT

# Last, so that none of the tests' folders hides a package.
sys.path.append(str(PACK_ROOT / "tests"))

from mock_card import MockCard, missing_requirement

__all__ = ["MockCard", "missing_requirement"]
