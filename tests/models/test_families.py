"""Every model family through a real server, against its eager twin."""

import pytest

from harness import has_gpu, workflow
from harness.families import FAMILIES, FamilyMissingError, is_known_miss, measure_family
from support.twins import render_twins

QUICK = {"Wan"}
# Its time embedding takes bf16 and computes in the model's type, and only a trace tells in which to fetch its weights.
BUILDS_FOR_PAGING = {"Mage-Flow": 1}


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
def test_a_family_runs_compiled_and_right_with_resident_and_with_paged_weights(server, family, backend):
    try:
        support = measure_family(server, family, backend)
    except FamilyMissingError as reason:
        pytest.skip(str(reason))
    assert support.is_right, support.report
    assert support.holds != is_known_miss(family, backend), support.report

    if has_gpu():  # It has just paged for real.
        return
    graph = workflow(support.model, kiln={"backend": backend}, plain_branch=True, report=True)
    graph["loader"]["class_type"] = "PagedLoader"
    paged = render_twins(server, graph=graph)
    if backend == "iree":  # This known miss fails its trial with paged weights too.
        paged.jobs = [job for job in paged.jobs if job["region"] != "MageTimestepProjEmbeddings"]
    paged.assert_right_and_compiled(share=0)
    graph["loader"]["class_type"] = "UNETLoader"
    resident = render_twins(server, graph=graph)
    assert (paged.compiled, paged.eager) == (resident.compiled, resident.eager), paged.report
    assert paged.compiles <= BUILDS_FOR_PAGING.get(family, 0), paged.report


def test_the_flop_count_is_that_of_the_layers_and_the_attention(server):
    """Without this, a counter that missed work would flatter every family."""
    batch, tokens, text, width, hidden, blocks = 2, 128, 32, 256, 1024, 2
    self_attention = 4 * tokens * width**2 + 2 * tokens * tokens * width
    cross_attention = 2 * (tokens + text) * width**2 + 2 * tokens * text * width
    block = self_attention + cross_attention + 2 * tokens * width * hidden
    embeddings = text * (4096 + width) * width + 8 * width**2
    patches_in_and_out = 2 * tokens * 64 * width

    prompt = server.queue(workflow("wan", after=[("HarnessCountFlops", {})]))
    server.wait(prompt).checked()

    expected = 2 * batch * (blocks * block + embeddings + patches_in_and_out)
    assert server.get(f"/harness/flops/{prompt}")["main_sampler"] == [expected] * 2
