"""ControlNets, masks, areas and guidance."""

import pytest

from harness import MAIN, PLAIN, add_node, relative_error
from harness.graphs import sampler_id
from support.twins import TOLERANCE, render_twins, twin_workflow, wait_for

CHANGED = 10 * TOLERANCE


def set_on_samplers(graph, **inputs):
    for branch in (MAIN, PLAIN):
        graph[sampler_id(branch)]["inputs"].update(inputs)
    return graph


def assert_changed_and_compiled(twins, earlier):
    assert relative_error(twins.eager_latent, earlier.eager_latent) > CHANGED
    return twins.assert_right_and_compiled()


def test_a_controlnet_at_several_strengths_and_ending_halfway(server, kiln):
    previous = render_twins(server, kiln=kiln, steps=4)
    graphs = [twin_workflow(kiln=kiln, steps=4, controlnet=strength) for strength in (1.0, 0.4, 1.0)]
    inputs = {"positive": ["positive", 0], "negative": ["negative", 0], "control_net": ["controlnet", 0]}
    timing = {"strength": 1.0, "start_percent": 0.0, "end_percent": 0.4}
    add_node(graphs[2], "controlled", "ControlNetApplyAdvanced", **inputs, image=["hint", 0], **timing)
    set_on_samplers(graphs[2], negative=["controlled", 1])
    for graph in graphs:
        previous = assert_changed_and_compiled(render_twins(server, graph=graph), previous)
        assert previous.compiles == 0


def with_compiled_controlnet(graph, kiln, node="ControlNetApply", **inputs):
    """Only the main branch's ControlNet goes through Kiln."""
    widgets = {"mode": "wait", "on_failure": "error", **kiln}
    compiled = add_node(graph, "kiln_net", "KilnCompileControlNet", control_net=["controlnet", 0], **widgets)
    inputs = {**graph["controlled"]["inputs"], **inputs}
    add_node(graph, "controlled", node, **inputs)
    graph[sampler_id(MAIN)]["inputs"]["positive"] = add_node(
        graph, "compiled", node, **inputs | {"control_net": compiled}
    )
    return graph


@pytest.mark.slow
def test_a_pack_that_converts_a_compiled_controlnet_gets_what_it_expects(server, kiln):
    def render(**inputs):
        graph = with_compiled_controlnet(twin_workflow(kiln=kiln, controlnet=1.0), kiln, "TestApplyMasked", **inputs)
        return render_twins(server, graph=graph)

    whole = render(mask=1.0, keeps_arguments=True).assert_right_and_compiled()
    masked = assert_changed_and_compiled(render(mask=0.0, keeps_arguments=True), whole)
    assert "ControlNet: " in masked.report and "Nothing ran through" not in masked.report

    lost = assert_changed_and_compiled(render(mask=0.0, keeps_arguments=False), whole)
    assert lost.compiled < masked.compiled
    assert "Nothing ran through Kiln Compile ControlNet" in lost.report


def test_a_controlnets_run_ends_with_a_cancelled_prompt(server):
    def summaries():
        return server.get("/kiln/models")["report"]

    graph = twin_workflow(controlnet=1.0, steps=10000, plain_branch=False, report=False)
    graph[sampler_id(MAIN)]["inputs"]["model"] = ["loader", 0]
    before, calls = summaries(), server.status()["calls"]["compiled"]
    prompt = server.queue(with_compiled_controlnet(graph, {"backend": "inductor"}))
    wait_for(lambda: server.status()["calls"]["compiled"] > calls)
    server.interrupt()
    assert server.wait(prompt).error == "interrupted"
    wait_for(lambda: summaries() != before and "ControlNet: " in summaries(), timeout=30)


def test_a_compiled_controlnet(server, kiln):
    plain, counts = render_twins(server, kiln=kiln), []
    for strength in (1.0, 0.4):
        graph = with_compiled_controlnet(twin_workflow(kiln=kiln, controlnet=strength), kiln)
        twins = assert_changed_and_compiled(render_twins(server, graph=graph), plain)
        assert twins.compiled > plain.compiled
        assert "ControlNet: " in twins.report
        counts.append(twins.compiles)
    assert counts[1] == 0


def test_inpainting(server, kiln):
    plain = render_twins(server, kiln=kiln)
    graph = twin_workflow(kiln=kiln)
    mask = add_node(graph, "mask", "SolidMask", value=0.6, width=128, height=128)
    masked = add_node(graph, "masked", "SetLatentNoiseMask", samples=["empty", 0], mask=mask)
    for branch in (MAIN, PLAIN):
        graph[f"{branch}_latent"]["inputs"]["latent"] = masked
    assert assert_changed_and_compiled(render_twins(server, graph=graph), plain).compiles == 0


@pytest.mark.slow
def test_area_conditioning(server, kiln):
    plain = render_twins(server, kiln=kiln)
    graph = twin_workflow(kiln=kiln)
    box = {"width": 64, "height": 96, "x": 0, "y": 0, "strength": 1.0}
    area = add_node(graph, "area", "ConditioningSetArea", conditioning=["negative", 0], **box)
    both = add_node(graph, "both", "ConditioningCombine", conditioning_1=["positive", 0], conditioning_2=area)
    assert_changed_and_compiled(render_twins(server, graph=set_on_samplers(graph, positive=both)), plain)


@pytest.mark.parametrize("cfg", [1.0, 7.0])
@pytest.mark.slow
def test_guidance(server, kiln, cfg):
    assert_changed_and_compiled(render_twins(server, kiln=kiln, cfg=cfg), render_twins(server, kiln=kiln))
