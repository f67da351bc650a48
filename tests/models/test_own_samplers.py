"""A model of WanVideoWrapper's type, which never passes through ComfyUI's sampler."""

import pytest

from harness import MAIN, PLAIN, add_node, relative_error
from support.twins import open_jobs, render_twins


def graph_of(mode="wait", sampler="WanVideoSampler", dtype="float32", compiles_itself=False, lora=0.0, skips=False):
    graph = {}
    model = loaded = add_node(graph, "loader", "WanVideoModelLoader", dtype=dtype, compiles_itself=compiles_itself)
    if mode:
        widgets = {"backend": "inductor", "mode": mode, "on_failure": "error"}
        model = add_node(graph, "kiln", "KilnCompileWanVideo", model=loaded, **widgets)
    for branch, wire in {MAIN: model, **({PLAIN: loaded} if mode == "wait" else {})}.items():
        latent = add_node(graph, f"{branch}_sampler", sampler, model=wire, tokens=40, lora=lora, skips=skips)
        add_node(graph, branch, "SaveLatent", samples=latent, filename_prefix=branch)
    add_node(graph, "report", "KilnReport", value=[f"{MAIN}_sampler", 0])
    return graph


def test_its_blocks_compile_whole_and_follow_a_lora_that_is_not_merged(server):
    plain = render_twins(server, graph=graph_of()).assert_right_and_compiled(0.999)
    patched = render_twins(server, graph=graph_of(sampler="WanVideoSamplerv2", lora=0.5))
    assert relative_error(patched.eager_latent, plain.eager_latent) > 0.02
    assert (plain.compiled, patched.assert_right_and_compiled().compiled, patched.compiles) == (6, 6, 0)


def test_blocks_that_a_cache_skips_do_not_count_as_uncompiled_work(server):
    twins = render_twins(server, graph=graph_of(skips=True)).assert_right_and_compiled(0.999)
    assert twins.compiled == 5
    assert "100.0% of its FLOPs" in twins.report


def test_a_norm_may_be_wider_than_its_block(server):
    twins = render_twins(server, graph=graph_of(dtype="bfloat16"))
    assert (twins.compiled, twins.eager) == (6, 0), twins.report
    assert twins.error < 2e-2


def test_kiln_stands_aside_where_the_pack_compiles(server):
    twins = render_twins(server, graph=graph_of(compiles_itself=True))
    assert (twins.compiled, twins.error) == (0, 0)
    assert "compile_args" in twins.report


@pytest.mark.parametrize(("mode", "calls"), [(None, 6), ("off", 0)])
def test_the_switch_reaches_it_unless_a_node_opts_out(server, mode, calls):
    server.post("/kiln/apply/everywhere")
    try:
        twins = render_twins(server, graph=graph_of(mode, lora=0.25))
    finally:
        server.post("/kiln/apply/nodes")
        for job in open_jobs(server):
            server.post(f"/kiln/jobs/{job['id']}/cancel")
    assert twins.compiled + twins.eager == calls
