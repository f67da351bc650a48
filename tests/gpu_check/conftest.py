import sys

from locations import PACK_ROOT

sys.path.append(str(PACK_ROOT / "benchmarks"))
