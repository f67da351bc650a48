import subprocess
import sys

import torch

from locations import PACK_ROOT


def test_the_pretended_check_fills_its_table(tmp_path):
    command = [sys.executable, PACK_ROOT / "scripts" / "gpu_check.py", "--pretend", "--out", tmp_path]
    ran = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert ran.stdout == (tmp_path / "table.md").read_text(encoding="utf-8")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in ran.stdout.splitlines()[4:]]
    assert rows[0][-1] == f"{int(torch.version.cuda is not None)} of 1 passed"
    kiln = [row for row in rows if row[2] == "Kiln"]
    assert [row[1] for row in kiln] == ["plain", "LoRA", "LoRA, short of VRAM", "plain"]
    assert all(0 < float(row[5]) < 1e-3 and row[6] == "100%" for row in kiln)
    assert [row[-1] for row in rows if row[2] == "TorchCompileModel"] == ["ok"] * 3
    assert sum("the LoRA changes" in row[-1] for row in rows) == 2
