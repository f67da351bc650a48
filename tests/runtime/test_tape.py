"""Which steps can be written down. The models are written as if they were ComfyUI's, since no other code may run."""

import json
import sys
import types
from functools import partial

import pytest
import torch

from card.paging import CARD, Lora, PagedCard, has_dynamic_vram
from comfyui_kiln.contract.tape import program_of
from comfyui_kiln.runtime.graphs.whole_step import Arguments, ModelWatch, write_down

CPU = torch.device("cpu")


@pytest.fixture
def model_of(monkeypatch):
    def make(body):
        import comfy.ops

        source = types.ModuleType("comfy.made_for_a_test")
        monkeypatch.setitem(sys.modules, source.__name__, source)
        vars(source).update(torch=torch, foreign=lambda x: x)
        exec(f"class Model(torch.nn.Module):\n def forward(self, x, notes): {body}", vars(source))
        exec("def step(model, args, recorder): return model(*args)", vars(source))
        model = source.Model()
        model.layer, model.calls = comfy.ops.manual_cast.Linear(4, 4).requires_grad_(False), 0
        for weight in model.parameters():
            weight.normal_()
        return model

    with torch.inference_mode():
        yield make


def written(model, device=CPU):
    args = torch.randn(3, 4), []
    return write_down(
        ModelWatch(model), Arguments(args, {}), device, partial(sys.modules[type(model).__module__].step, model, args)
    )[1]


def replay(whole, x):
    assert not isinstance(whole, str), whole
    with whole.tensors(Arguments((x, []), {})) as tensors:
        return tensors and program_of(json.loads(json.dumps(whole.tape)), [])(tensors)[0]


@pytest.mark.parametrize(
    "body",
    [
        "return torch.cat(self.layer(x).sin().chunk(2, dim=1)[::-1], dim=1)",
        "y = torch.zeros(3, 4); y[:, 1:] += self.layer(x)[:, :3]; return y",
        "y = torch.tensor([1.0, 2, 3, 4]); y += x[0]; return self.layer(y)",
        "y = x.clone(); view = y[0]; y.mul_(2); return view + torch.arange(4)",
    ],
)
def test_a_replay_gives_the_models_result_each_time(model_of, body):
    whole = written(model := model_of(body))
    for x in torch.randn(2, 3, 4):
        assert torch.equal(replay(whole, x), model(x, []))
        model.layer.weight.mul_(2)
    assert whole.holds()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return x if x[0, 0] > 0 else -x", "between its blocks"),
        ("return x * x.tolist()[0][0]", "reads the values"),
        ("return x * float(x.numpy()[0, 0])", "reads the values"),
        ("return x[x > 0]", "between its blocks"),
        ("return x + torch.randn_like(x)", "randn_like"),
        ("return torch.nn.functional.dropout(x, 0.5, True)", "dropout"),
        ("return foreign(x) + 1", "other code"),
        ("x[0].mul_(2); return x + 1", "writes to an input"),
        ("self.layer.weight.t().add_(1); return x + 1", "writes to an input or a weight"),
        ("self.calls += 1; return x * self.calls", "keeps state"),
        ("self.last = x + 1; return x * 2", "keeps state"),
        ("notes.append(1); return x * len(notes)", "keeps state"),
        ("return x.to('meta')", "between devices"),
        ("return torch.from_dlpack(x.__dlpack__()) + 1", "reads the values"),
    ],
)
def test_a_step_that_is_no_plain_function_is_refused(model_of, body, reason):
    assert reason in written(model_of(body))
    assert sys.getprofile() is None


@pytest.mark.skipif(not has_dynamic_vram(), reason="This ComfyUI has no dynamic VRAM.")
def test_paged_weights_are_replayed_only_while_they_are_on_the_card(model_of, monkeypatch):
    model, card, x = model_of("return self.layer(x)"), PagedCard(), torch.randn(3, 4)
    # The stand-ins are Python of the tests' own.
    tape = sys.modules["comfyui_kiln.runtime.graphs.recorder"]
    monkeypatch.setattr(tape, "_LIBRARIES", tape._LIBRARIES | {"card"})
    monkeypatch.setattr(tape, "_READS_MEMORY", ())
    bare = model(x, [])
    card.page(model)
    with card.in_use():
        assert isinstance(written(model, CARD), str), "the weights arrive in this step"
        whole = written(model, CARD)
        assert torch.equal(replay(whole, x), bare)
        card.reclaim()
        assert replay(whole, x) is None
        model(x, [])
        assert torch.equal(replay(whole, x), bare)
        model.layer.weight_lowvram_function, model.layer._v_signature = Lora(), None
        assert replay(whole, x) is None
        assert not torch.allclose(patched := model(x, []), bare)
        assert torch.equal(replay(whole, x), patched)
    assert not any(card.pages.pins)
