"""Nodes that take one count for each step. A POST to /tests/counts gives the counts since the last one."""

import gc

import torch
from aiohttp import web
from comfy.quant_ops import QuantizedTensor
from server import PromptServer
from torch.overrides import TorchFunctionMode

_counts = []


class _Watch:
    CATEGORY = "tests"
    FUNCTION = "attach"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def attach(self, model):
        def apply(apply_model, call):
            result, count = self.count(model.model, lambda: apply_model(call["input"], call["timestep"], **call["c"]))
            _counts.append(count)
            return result

        clone = model.clone()
        clone.set_model_unet_function_wrapper(apply)
        return (clone,)


class WatchCopies(_Watch):
    """The fp32 tensors alive after the step that have the shape of one of the model's linear weights."""

    def count(self, model, step):
        result = step()
        shapes = {(layer.out_features, layer.in_features) for layer in model.modules() if hasattr(layer, "in_features")}
        gc.collect()
        tensors = (value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter))
        return result, sum(tensor.dtype == torch.float32 and tensor.shape in shapes for tensor in tensors)


class _QuantisedProducts(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.nn.functional.linear and isinstance(args[1], QuantizedTensor)
        return func(*args, **(kwargs or {}))


class WatchQuantisedProducts(_Watch):
    """The products in the step whose weight was still quantised."""

    def count(self, model, step):
        with _QuantisedProducts() as products:
            return step(), products.count


@PromptServer.instance.routes.post("/tests/counts")
async def take_counts(_):
    counts = _counts.copy()
    _counts.clear()
    return web.json_response(counts)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (WatchCopies, WatchQuantisedProducts)}
