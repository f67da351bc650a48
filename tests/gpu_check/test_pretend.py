import subprocess
import sys

import pytest

from locations import PACK_ROOT
from mock_card import missing_requirement

pytestmark = pytest.mark.skipif(bool(missing_requirement()), reason=str(missing_requirement()))


def pretend(out, *parts):
    """The table's rows, by column."""
    command = [sys.executable, PACK_ROOT / "scripts" / "gpu_check.py", "--pretend", "--minutes", "20", "--out", out]
    ran = subprocess.run([*command, "--only", *parts], capture_output=True, encoding="utf-8", errors="replace")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert ran.stdout == (out / "table.md").read_text(encoding="utf-8")
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in ran.stdout.splitlines()[2:])
    return [dict(zip(header, row, strict=True)) for row in rows]


def rows_of(contender, rows):
    return [row for row in rows if row["Contender"] == contender]


def assert_kiln_was_timed(rows, settings):
    for contender in ("Kiln defaults", "Kiln inductor"):
        assert [row["Setting"] for row in rows_of(contender, rows)] == settings
        assert all(row["First prompt"].endswith("×") for row in rows_of(contender, rows))
        assert all(row["Later prompts"].endswith("×") for row in rows_of(contender, rows))
    assert all(0 < float(row["Error"]) < 0.05 and row["Compiled"] == "100%" for row in rows_of("Kiln inductor", rows))


@pytest.mark.slow
def test_the_check_of_a_model_fills_its_table(tmp_path):
    rows = pretend(tmp_path, "wan")
    assert_kiln_was_timed(rows, ["plain", "LoRA", "LoRA, short of VRAM"])
    assert [row["Result"] for row in rows_of("TorchCompileModel", rows)] == ["ok"] * 2
    assert sum("the LoRA changes" in row["Result"] for row in rows) == 2
    on_card = [row["On card"] for row in rows_of("eager", rows)]
    assert on_card[0] == "100%" != on_card[-1]


@pytest.mark.slow
def test_the_check_runs_a_gpu_test_and_times_a_vae(tmp_path):
    rows = pretend(tmp_path, "tests", "vae")
    assert rows[0]["Result"] == "1 of 1 passed"
    assert_kiln_was_timed(rows, ["plain"])
