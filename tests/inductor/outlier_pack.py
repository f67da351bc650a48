"""A node pack that gives the second block of Wan the outliers of a trained model."""

import torch

BLOCK = "diffusion_model.blocks.1"
CHANNEL = 5


class TestOutliers:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "apply"
    CATEGORY = "test"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def apply(self, model):
        """One input of the feed-forward layer is huge, and so are the weights that Strassen's method pairs it with."""
        patched = model.clone()
        names = f"{BLOCK}.modulation", f"{BLOCK}.ffn.0.weight"
        modulation, matrix = (model.get_model_object(name).detach().clone() for name in names)
        modulation[0, 4, CHANNEL] = 1e4
        matrix[:, CHANNEL] /= 1e4
        matrix[:, CHANNEL + matrix.shape[1] // 2] *= 100
        for name, value in zip(names, (modulation, matrix), strict=True):
            patched.add_object_patch(name, torch.nn.Parameter(value, requires_grad=False))
        return (patched,)


NODE_CLASS_MAPPINGS = {"TestOutliers": TestOutliers}
