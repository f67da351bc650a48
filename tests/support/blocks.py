"""Turns a block into what the worker hands to a backend: a function of its inputs and then its weights."""

import torch


def with_weights_as_inputs(block, *last_arguments):
    """The function, and the shapes of the weights that follow the block's inputs."""
    weights = dict(block.named_parameters())

    def call(*tensors):
        inputs = [tensor.clone() for tensor in tensors[: -len(weights)]]
        named = dict(zip(weights, tensors[len(inputs) :], strict=True))
        result = torch.func.functional_call(block, named, (*inputs, *last_arguments))
        return tuple(tensor.contiguous() for tensor in (result if isinstance(result, tuple) else (result,)))

    return call, [weight.shape for weight in weights.values()]
