"""A node pack that reaches into models in the ways that other packs do, and counts how often each patch runs."""

import copy
import gc
import inspect
import os
import pickle
import sys
import time
import weakref
from collections import Counter

import comfy.controlnet
import comfy.ldm.modules.attention as attention
import psutil
import torch
from aiohttp import web
from comfy.ldm.modules.diffusionmodules import openaimodel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import PatcherInjection, WrappersMP
from comfy_execution.utils import get_executing_context
from server import PromptServer

_runs = Counter()
_models = []


def _count():
    _runs[get_executing_context().node_id] += 1


def _block(model):
    return model.model.diffusion_model.input_blocks[1][1].transformer_blocks[0]


def _scaled(function, strength):
    def scaled(*args, **kwargs):
        _count()
        return function(*args, **kwargs) * strength

    return scaled


def _while_sampling(model, install):
    """`install` changes something that all models share, and returns how to undo it."""

    def sample(executor, *args, **kwargs):
        undo = install()
        try:
            return executor(*args, **kwargs)
        finally:
            undo()

    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "test", sample)


def _replacing(owner, name, strength):
    def install():
        original = getattr(owner, name)
        setattr(owner, name, _scaled(original, strength))
        return lambda: setattr(owner, name, original)

    return install


def image_prompt(model, strength):
    def attend(q, k, v, extra):
        _count()
        heads = extra["n_heads"]
        image = attention.optimized_attention(q, k[:, :4], v[:, :4], heads)
        return attention.optimized_attention(q, k, v, heads) + strength * image

    model.set_model_attn2_replace(attend, "input", 1)


def reads_options(model, strength):
    """Acts between blocks, on what the last transformer left in the options."""

    def scale(hidden, skip, options):
        _count()
        _, _, height, width = options["activations_shape"]
        return hidden * (1 + strength * width / height + options["block_index"]), skip

    model.set_model_output_block_patch(scale)


def attention_override(model, strength):
    def override(function, *args, **kwargs):
        _count()
        result = function(*args, **kwargs)
        return torch.from_numpy(result.cpu().numpy() * strength).to(result.device)

    model.model_options["transformer_options"]["optimized_attention_override"] = override


def instance_forward(model, strength):
    feed_forward = _block(model).ff
    own = _scaled(type(feed_forward).forward.__get__(feed_forward), strength)
    model.add_object_patch("diffusion_model.input_blocks.1.1.transformer_blocks.0.ff.forward", own)


def class_forward(model, strength):
    _while_sampling(model, _replacing(attention.FeedForward, "forward", strength))


def attention_function(model, strength):
    _while_sampling(model, _replacing(attention, "optimized_attention", strength))


def torch_function(model, strength):
    _while_sampling(model, _replacing(torch.nn.functional, "gelu", strength))


def torch_attention(model, strength):
    _while_sampling(model, _replacing(torch.nn.functional, "scaled_dot_product_attention", strength))


def tensor_operator(model, strength):
    """Replaces a part of torch that no guard names. GEGLU's product is the only one of this width."""

    def multiply(first, second):
        result = torch._C.TensorBase.__mul__(first, second)
        if result.shape[-1:] != (1280,) or result.ndim != 3:
            return result
        _count()
        return result.mul_(strength)

    def install():
        torch.Tensor.__mul__ = multiply
        return lambda: delattr(torch.Tensor, "__mul__")

    _while_sampling(model, install)


def copies_options(model, strength):
    def post_cfg(args):
        _count()
        copied = copy.deepcopy(args["model_options"]["transformer_options"])
        copy.deepcopy(args["model_options"])
        _runs["copied bytes"] = max(_runs["copied bytes"], len(pickle.dumps(copied.get("wrappers"))))
        return args["denoised"] * strength

    model.set_model_sampler_post_cfg_function(post_cfg)


def copies_block(model, strength):
    """Runs a copy of a block, made in the middle of a step."""

    def patch(hidden, options):
        _count()
        twin = copy.deepcopy(transformer)
        twin.proj_out.weight = torch.nn.Parameter(twin.proj_out.weight * strength)
        return twin(hidden, torch.ones(len(hidden), 2, 768, device=hidden.device), {})

    transformer = model.model.diffusion_model.input_blocks[1][1]
    model.set_model_input_block_patch(patch)


class Motion(torch.nn.Module):
    def __init__(self, strength):
        super().__init__()
        self.layer, self.strength = torch.nn.Conv2d(320, 320, 3, padding=1), strength
        self.layer.weight.data.normal_(std=0.02, generator=torch.Generator().manual_seed(0))
        self.layer.bias.data.zero_()

    def forward(self, x):
        _count()
        return x + self.strength * self.layer(x)


def injects_module(model, strength):
    """When the model is loaded, which is after the sampler's wrappers have begun."""
    stage = model.model.diffusion_model.input_blocks[1]

    def inject(patcher):
        stage.append(Motion(strength).to(patcher.load_device))

    model.set_injections("test", [PatcherInjection(inject=inject, eject=lambda _: stage.pop(-1))])
    _while_sampling(model, lambda: model.eject_model)


def unseen_work(model, strength):
    """Multiplies outside any module, about as much as the model does."""

    def wrapper(executor, *args, **kwargs):
        torch.ones(2048, 2048) @ torch.ones(2048, 1024)
        return executor(*args, **kwargs)

    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "test", wrapper)


def counts_steps(model, strength):
    """Its result depends on how often it has run."""

    def wrapper(executor, *args, **kwargs):
        _count()
        steps.append(None)
        return executor(*args, **kwargs) * (1 + strength * len(steps))

    steps = []
    _while_sampling(model, lambda: steps.clear)
    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "test", wrapper)


def dear_first_steps(model, strength):
    def wrapper(executor, *args, **kwargs):
        steps.append(None)
        time.sleep(strength * (len(steps) <= 4))
        return executor(*args, **kwargs)

    steps = []
    _while_sampling(model, lambda: steps.clear)
    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "test", wrapper)


def hook(model, strength):
    layer = _block(model).attn1.to_v
    scale = _scaled(lambda module, args, output: output, strength)
    _while_sampling(model, lambda: layer.register_forward_hook(scale).remove)


def mid_step_forward(model, strength):
    """Replaces a layer's forward from the second step on, and only while its block runs."""
    block, calls = _block(model), []

    def install():
        def before(*_):
            calls.append(None)
            if len(calls) > 1:
                block.ff.forward = _scaled(type(block.ff).forward.__get__(block.ff), strength)

        calls.clear()
        handles = [
            block.register_forward_pre_hook(before),
            block.register_forward_hook(lambda *_: vars(block.ff).pop("forward", None) and None),
        ]
        return lambda: [handle.remove() for handle in handles]

    _while_sampling(model, install)


def step_cache(model, strength):
    """Skips the model on every second step."""

    def cached(executor, *args, **kwargs):
        _count()
        if kept:
            return kept.pop() * strength
        kept.append(executor(*args, **kwargs))
        return kept[0]

    kept = []
    _while_sampling(model, lambda: kept.clear)
    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "test", cached)


def weight_wrapper(model, strength):
    key = "diffusion_model.input_blocks.1.1.transformer_blocks.0.ff.net.2.weight"
    model.add_weight_wrapper(key, lambda weight: weight * strength)
    # ComfyUI installs weight wrappers only when it loads a model that has changed.
    model.patches_uuid = object()


def partial_load(model, strength):
    """On a CPU ComfyUI always loads whole models. This grants `strength` of the size, as a small card would."""

    def load_a_part(device, extra_memory=0, **kwargs):
        type(model).partially_load(model, device, extra_memory, **kwargs)
        model.partially_unload(model.offload_device, model.loaded_size() - model.model_size() * strength)
        _runs["patched at each call"] = model.model.lowvram_patch_counter

    model.partially_load = load_a_part


def unrelated_option(model, strength):
    model.model_options["transformer_options"]["my_prompt"] = "a secret prompt"


def _after_five_steps(model, install):
    steps, undo = [], []

    def post_cfg(args):
        steps.append(None)
        if len(steps) == 5:
            undo.append(install())
        return args["denoised"]

    model.set_model_sampler_post_cfg_function(post_cfg)
    _while_sampling(model, lambda: steps.clear() or (lambda: undo.pop()()))


def _setting(owner, name, change):
    def install():
        original = getattr(owner, name)
        setattr(owner, name, change(original))
        return lambda: setattr(owner, name, original)

    return install


def late_class_forward(model, strength):
    _after_five_steps(model, _replacing(attention.FeedForward, "forward", strength))


def late_function(model, strength):
    """One that runs between the blocks."""
    _after_five_steps(model, _replacing(openaimodel, "timestep_embedding", strength))


def late_hook(model, strength):
    layer = model.model.diffusion_model.out[0]
    scale = _scaled(lambda module, args, output: output, strength)
    _after_five_steps(model, lambda: layer.register_forward_hook(scale).remove)


def late_attribute(model, strength):
    _after_five_steps(model, _setting(model.model.diffusion_model.out[0], "eps", lambda _: strength))


def late_weight(model, strength):
    layer = _block(model).ff.net[2]
    _after_five_steps(model, _setting(layer, "weight", lambda weight: torch.nn.Parameter(weight * strength, False)))


def late_weight_function(model, strength):
    patches = [lambda weight: weight * strength]
    _after_five_steps(model, _setting(_block(model).ff.net[2], "weight_function", lambda _: patches))


def deep_clone(model, strength):
    return model.clone(force_deepcopy=True)


def other_network(model, strength):
    network = copy.deepcopy(model.get_model_object("diffusion_model"))
    for module in network.modules():
        # With this note from the last load, ComfyUI would merge no LoRA into the copy.
        vars(module).pop("comfy_patched_weights", None)
    model.add_object_patch("diffusion_model", network)


def shared_weight(model, strength):
    layers = model.model.diffusion_model.blocks[0].self_attn
    _while_sampling(model, _setting(layers.v, "weight", lambda _: layers.q.weight))


def subclass(model, strength):
    cls = type(model.model.diffusion_model.blocks[1].cross_attn)
    scaled = type("Scaled", (cls,), {"forward": _scaled(cls.forward, strength)})
    model.add_object_patch("diffusion_model.blocks.0.cross_attn.__class__", scaled)


def wraps_silu(model, strength):
    _while_sampling(model, _replacing(torch.nn.functional, "silu", strength))


def wraps_layer_norm(model, strength):
    _while_sampling(model, _replacing(torch.nn.functional, "layer_norm", strength))


class Engine:
    """As the loaders of prebuilt engines make. It can be neither hashed nor weakly referred to."""

    __slots__ = ("_run", "dtype", "patch_embedding")
    __hash__ = None

    def __init__(self, run, network):
        self._run, self.dtype, self.patch_embedding = run, network.dtype, network.patch_embedding

    def __call__(self, *args, **kwargs):
        return self._run(*args, **kwargs)


def _in_networks_place(model, make):
    network = model.model.diffusion_model

    def install():
        del model.model.diffusion_model
        model.model.diffusion_model = make(network)
        return lambda: delattr(model.model, "diffusion_model") or setattr(model.model, "diffusion_model", network)

    # First of all wrappers, so that Kiln never sees the real network.
    _while_sampling(model, install)
    wrappers = model.wrappers[WrappersMP.OUTER_SAMPLE]
    model.wrappers[WrappersMP.OUTER_SAMPLE] = {"test": wrappers.pop("test"), **wrappers}


def callable_network(model, strength):
    _in_networks_place(model, lambda network: Engine(_scaled(network, strength), network))


def _compiled(function):
    return torch.compile(function, fullgraph=True, backend="eager")


def _with_other_head(model, strength):
    model.add_object_patch("diffusion_model.head.norm.eps", strength)


def compiled_network(model, strength):
    _with_other_head(model, strength)
    model.add_object_patch("diffusion_model", _compiled(model.get_model_object("diffusion_model")))


def compiled_forward(model, strength):
    _with_other_head(model, strength)
    model.add_object_patch("diffusion_model.forward", _compiled(model.get_model_object("diffusion_model").forward))


def compiled_within(model, strength):
    _with_other_head(model, strength)
    model.add_object_patch(
        "diffusion_model.forward_orig", _compiled(model.get_model_object("diffusion_model").forward_orig)
    )


def compiled_function(model, strength):
    scale = _compiled(lambda x: x * strength)
    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "test", lambda run, *a, **k: scale(run(*a, **k)))


def aborts_recordings(model, strength):
    """As the driver does when dynamic VRAM waits for the device within one."""
    torch.cuda.CUDAGraph.capture_end = lambda _: os.abort()


def own_attention(model, strength):
    """As newer ComfyUI notes a checkpoint's choice of a kernel for a layer."""
    choice, network = type("AttentionChoice", (torch.nn.Module,), {})(), model.model.diffusion_model
    choice.function = attention.optimized_attention
    _while_sampling(model, lambda: network.add_module("choice", choice) or (lambda: delattr(network, "choice")))


def always_nan(model, strength):
    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "test", lambda run, *a, **k: run(*a, **k) * torch.nan)


def watched(model, strength):
    _models.append(weakref.ref(model.model.diffusion_model))


_PATCHES = {
    function.__name__: function
    for function in (
        *(image_prompt, attention_override, instance_forward, class_forward, attention_function, torch_function),
        *(hook, mid_step_forward, step_cache, weight_wrapper, partial_load, unrelated_option, always_nan, watched),
        *(reads_options, torch_attention, tensor_operator, copies_options, copies_block, injects_module, unseen_work),
        *(counts_steps, dear_first_steps, other_network, shared_weight, subclass, wraps_silu, wraps_layer_norm),
        *(
            callable_network,
            compiled_network,
            compiled_forward,
            compiled_within,
            compiled_function,
            aborts_recordings,
            own_attention,
        ),
        *[deep_clone] * ("force_deepcopy" in inspect.signature(ModelPatcher.clone).parameters),
        *(late_class_forward, late_function, late_hook, late_attribute, late_weight, late_weight_function),
    )
}


class PatchNode:
    CATEGORY = "test"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "kind": (list(_PATCHES),), "strength": ("FLOAT",)}}

    def patch(self, model, kind, strength):
        patched = model.clone()
        return (_PATCHES[kind](patched, strength) or patched,)


@PromptServer.instance.routes.post("/test/runs")
async def _take_runs(_):
    """How often patches ran since the last request, by the id of the sampler node."""
    runs = dict(_runs)
    _runs.clear()
    return web.json_response(runs)


@PromptServer.instance.routes.get("/test/state")
async def _state(_):
    gc.collect()
    models = {model() for model in _models} - {None}
    return web.json_response(
        {
            "live_models": len(models),
            "swapped": sum(type(vars(part).get("forward")).__name__ == "Swap" for m in models for part in m.modules()),
            "resident": psutil.Process().memory_info().rss,
            "compilers": [name for name in ("torch._inductor.compile_fx", "iree.compiler") if name in sys.modules],
        }
    )


@PromptServer.instance.routes.post("/test/toggle_unknown_comfyui")
async def _toggle_unknown_comfyui(_):
    """As if an update had renamed a function that Kiln relies on and that sampling can do without."""
    names = vars(attention)
    old, new = ("wrap_attn", "renamed") if "wrap_attn" in names else ("renamed", "wrap_attn")
    names[new] = names.pop(old)
    return web.json_response({})


@PromptServer.instance.routes.post("/test/small_gpu")
async def _act_as_a_full_gpu(_):
    """Builds now count as needing device memory, of which none is ever free."""
    runtime = {name.rpartition(".")[2]: module for name, module in sys.modules.items() if "kiln.runtime." in name}
    runtime["kinds"].BuildRequest.uses_device_memory = True
    runtime["host"].free_device_bytes = lambda device: 0
    return web.json_response({})


@PromptServer.instance.routes.post("/test/fast_device")
async def _toggle_fast_device(_):
    """The processor counts as so fast that every step is bound by the host."""
    graphs = next(module for name, module in sys.modules.items() if name.endswith(".graphs.run_graphs"))
    graphs._HOST_BOUND_FLOPS *= 1e9 if graphs._HOST_BOUND_FLOPS < 1e12 else 1e-9
    return web.json_response({})


@PromptServer.instance.routes.post("/test/tight_memory")
async def _toggle_tight_memory(_):
    """There is room for eager, and none for the copies that a comparison needs."""
    execution = next(module for name, module in sys.modules.items() if name.endswith(".dispatch.execution"))
    compare = execution.compare
    execution.compare = getattr(compare, "usual", None) or (lambda *_: torch.empty(1 << 50))
    if not hasattr(compare, "usual"):
        execution.compare.usual = compare
    return web.json_response({})


class MaskedControlNet(comfy.controlnet.ControlNet):
    def control_merge(self, control, *args, **kwargs):
        masked = {name: [row if row is None else row * self.mask for row in rows] for name, rows in control.items()}
        return super().control_merge(masked, *args, **kwargs)


class ApplyMasked:
    """Converts ComfyUI's own ControlNet, and no subclass of it, into a class that knows masks."""

    CATEGORY = "test"
    FUNCTION = "apply"
    RETURN_TYPES = ("CONDITIONING",)

    @classmethod
    def INPUT_TYPES(cls):
        links = {"conditioning": ("CONDITIONING",), "control_net": ("CONTROL_NET",), "image": ("IMAGE",)}
        return {"required": {**links, "mask": ("FLOAT",), "keeps_arguments": ("BOOLEAN",)}}

    def apply(self, conditioning, control_net, image, mask, keeps_arguments):
        control = copy.copy(control_net).copy()
        if type(control) is comfy.controlnet.ControlNet:
            control = MaskedControlNet(control.control_model, load_device=control.load_device)
            control_net.copy_to(control)
            control.mask, control.extra_args = mask, control.extra_args if keeps_arguments else {}
        control.set_cond_hint(image.movedim(-1, 1))
        return (
            [[text, {**extras, "control": control, "control_apply_to_uncond": True}] for text, extras in conditioning],
        )


NODE_CLASS_MAPPINGS = {"TestPatch": PatchNode, "TestApplyMasked": ApplyMasked}
