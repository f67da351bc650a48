"""Quantised weights through a real server, against the eager twin, without a LoRA and with one."""

import pytest

from harness import has_gpu, lora, model_file, relative_error, workflow
from support.quantised import fast_fp8, fp8_tensors, gguf_style, int8_tensors, loaded_by, plain_fp8, scaled_fp8
from support.twins import render_twins

pytestmark = pytest.mark.skipif(has_gpu(), reason="a card has no fp8 products in fp32, so tests/gpu covers these")


def full_precision_copies(server, loader, backend, **arguments):
    """The count after each of two steps."""
    server.render(loaded_by(loader, backend, after=[("WatchCopies", {})], plain_branch=False, **arguments)).checked()
    return server.post("/tests/counts")


@pytest.mark.parametrize(
    "weights",
    [scaled_fp8, gguf_style, *(pytest.param(kind, marks=pytest.mark.slow) for kind in (plain_fp8, fp8_tensors))],
)
def test_quantised_weights_run_compiled_and_a_lora_compiles_nothing(server, backend, weights):
    loader = weights(server)
    bare = render_twins(server, graph=loaded_by(loader, backend))
    bare.assert_right_and_compiled(share=0.999)

    patched = render_twins(server, graph=loaded_by(loader, backend, before=[lora("sd15")]))
    assert relative_error(patched.eager_latent, bare.eager_latent) > 0.02
    patched.assert_right_and_compiled(share=0.999)
    assert patched.compiles == 0

    assert full_precision_copies(server, loader, backend, before=[lora("sd15")]) == [0, 0]


def test_the_watch_for_copies_sees_full_precision_weights(server):
    loader = "UNETLoader", {"unet_name": model_file("sd15", dtype="fp32").name, "weight_dtype": "default"}
    assert min(full_precision_copies(server, loader, None, kiln=None, report=False)) > 40


@pytest.mark.slow
def test_gguf_style_norms_without_weights_stay_in_their_block(server, backend):
    loader = "PackedLoader", {"unet_name": model_file("wan").name}
    render_twins(server, graph=loaded_by(loader, backend, "wan", before=[lora("wan")])).assert_right_and_compiled(
        share=0.999
    )


def assert_layers_keep_their_products(server, loader, backend, full_precision, model="sd15"):
    """Rounding the activations turns a difference of one bit into one as large as the rounding itself.

    So the twins can be no closer than that, and the products are counted to show that Kiln left them as they were.
    """
    renders = []
    for loras in ([], [lora(model, strength=2)]):
        graph = loaded_by(loader, backend, model, before=loras, after=[("WatchQuantisedProducts", {})])
        renders.append(render_twins(server, graph=graph))
        _, with_kiln, _, without_kiln = server.post("/tests/counts")
        assert with_kiln == without_kiln > 20
    bare, patched = renders
    rounding = relative_error(bare.eager_latent, full_precision)
    assert relative_error(patched.eager_latent, bare.eager_latent) > 4 * rounding
    assert patched.compiles == 0
    for twins in renders:
        assert twins.error < 1.5 * rounding
        assert not twins.failures
        rows = [row for row in twins.report.splitlines() if row.endswith("calls compiled") or "calls compiled, " in row]
        uncompiled = {row.split()[0].rstrip(":") for row in rows if "not compiled" in row}
        if backend == "inductor":
            # A layer that stands alone has nothing around it to compile.
            assert uncompiled <= {"Linear"}, twins.report
            assert any("Block" in row for row in rows), twins.report
        else:
            assert "cannot call layers that have their own way to multiply" in twins.report
            # In each of two steps: both halves of five ResBlocks, two skip connections and eight projections.
            assert twins.compiled == 2 * (2 * 5 + 2 + 8), twins.report


@pytest.mark.slow
def test_layers_that_multiply_in_fp8_go_on_doing_so(server, backend):
    stock, inputs = fast_fp8(server)
    full_precision = server.render(loaded_by((stock, inputs), None, kiln=None, plain_branch=False, report=False)).latent
    assert_layers_keep_their_products(server, ("LoaderOnFp8Card", inputs), backend, full_precision)


def test_a_transformer_whose_layers_all_multiply_in_fp8_is_compiled_around_them(server):
    loader = "LoaderOnFp8Card", {"unet_name": model_file("wan").name, "weight_dtype": "fp8_e4m3fn_fast"}
    assert_layers_keep_their_products(server, loader, "inductor", server.render(workflow("wan")).latent, "wan")


@pytest.mark.slow
def test_layers_that_multiply_in_int8_go_on_doing_so_under_iree(server, comfyui):
    from comfy.quant_ops import QUANT_ALGOS

    if "int8_tensorwise" not in QUANT_ALGOS:
        pytest.skip("This ComfyUI has no int8 format.")
    full_precision = server.render(workflow("sd15")).latent
    assert_layers_keep_their_products(server, int8_tensors(server), "iree", full_precision)


@pytest.mark.slow
def test_a_card_without_fp8_gets_weights_that_are_already_cast(server, backend):
    twins = render_twins(
        server, graph=loaded_by(plain_fp8(server), backend, before=[lora("sd15")], after=[("CardWithoutFp8", {})])
    )
    twins.assert_right_and_compiled(share=0.999)
