"""Precision changes when it is asked for, and only then."""

from pathlib import Path

import pytest

from harness import add_node, lora, relative_error, workflow
from support.servers import patch, start_server
from support.twins import render_twins

EXACT = 1e-4
SAGE = Path(__file__).parents[1] / "support" / "sage"


@pytest.mark.parametrize(("precision", "largest_error"), [("bf16", 0.05), ("fp16", 0.01), ("int8", 0.1)])
@pytest.mark.slow
def test_a_lower_precision_is_used_and_follows_a_lora(server, kiln, precision, largest_error):
    settings = {"kiln": kiln, "steps": 1, "options": {"precision": precision}}
    plain, patched = render_twins(server, **settings), render_twins(server, before=[lora("sd15", 2.0)], **settings)
    assert relative_error(patched.eager_latent, plain.eager_latent) > 2 * largest_error
    for twins in (plain, patched):
        assert EXACT < twins.error < largest_error
        assert (twins.eager, twins.failures) == (0, [])
    assert patched.compiles == 0
    assert render_twins(server, kiln=kiln, steps=1).assert_right_and_compiled().error < EXACT


@pytest.mark.slow
def test_8_bit_attention_is_used_only_when_it_is_asked_for(server, cache, tmp_path):
    asked = {"steps": 1, "options": {"attention": "int8"}}
    refused = render_twins(server, checked=False, kiln={"on_failure": "error"}, **asked)
    assert "8-bit attention needs" in refused.result.error
    with start_server(tmp_path, cache, env={"PYTHONPATH": SAGE}) as sage:
        assert render_twins(sage, steps=1).assert_right_and_compiled().error < EXACT
        twins = render_twins(sage, **asked)
        chosen = render_twins(sage, after=[patch("own_attention")], **asked)
        assert chosen.assert_right_and_compiled().error < EXACT, "a checkpoint's own choices stay"
    assert twins.error > 10 * EXACT
    assert twins.share > 0.7


@pytest.mark.slow
def test_the_benchmark_node_times_every_precision(server):
    graph = {name: node for name, node in workflow("wan", size=64).items() if name in ("loader", "positive", "empty")}
    inputs = {"model": ["loader", 0], "positive": ["positive", 0], "latent": ["empty", 0]}
    add_node(graph, "benchmark", "KilnBenchmark", every_precision=True, **inputs)
    table = server.render(graph).checked().history["outputs"]["benchmark"]["text"][0]
    rows = [[cell.strip() for cell in line.split("|")] for line in table.splitlines() if line.startswith("| inductor")]
    errors = {cells[1].removeprefix("inductor").strip(", "): float(cells[6]) for cells in rows}
    assert errors[""] < errors["fp16"] < min(errors["bf16"], errors["int8"]) < 0.1
