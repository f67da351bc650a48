"""A sampler that waits for a heavy model on a CPU."""

import pytest

from comfyui_kiln.backends.inductor.processor import this_processor
from harness import has_gpu, lora, relative_error
from support.servers import start_server
from support.twins import TOLERANCE, render_twins, settle

pytestmark = pytest.mark.skipif(has_gpu() or not this_processor().is_x86, reason="only an x86 CPU has drafts")


def ended(twins):
    return {job["recipe"] for job in twins.jobs if job["state"] == "done"}


@pytest.fixture(scope="module")
def drafted(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("drafts")) as server:
        # This holds back the builds that would replace the drafts.
        server.post("/harness/keep_worker")
        yield server, render_twins(server, size=256, steps=1)


def test_the_first_picture_waits_for_drafts_only(drafted):
    server, first = drafted
    assert ended(first.assert_right_and_compiled(0.999)) == {"draft"}
    assert "inductor (draft)" in first.report
    assert server.get("/kiln/models")["models"][0]["text"].startswith("Compiling, 1 of ")


def test_they_serve_another_size_prompt_batch_and_lora(drafted):
    changes = {"size": (384, 296), "tokens": 154, "cfg": 1.0}
    plain = render_twins(drafted[0], steps=1, **changes).assert_right_and_compiled(0.999)
    patched = render_twins(drafted[0], steps=1, before=[lora("sd15")], **changes)
    assert relative_error(patched.eager_latent, plain.eager_latent) > 10 * TOLERANCE
    assert not ended(plain) and not ended(patched.assert_right_and_compiled(0.999))


@pytest.mark.slow
def test_the_real_builds_follow_and_take_over(drafted):
    server = drafted[0]
    server.post("/harness/release_worker")
    settle(server)
    final = render_twins(server, size=256, steps=1).assert_right_and_compiled(0.999)
    assert not final.jobs and "(draft)" not in final.report
