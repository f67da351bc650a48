"""Stands in for SageAttention, which needs a GPU. It cannot be traced, and its result is visibly its own."""

import torch


def sageattn(q, k, v, tensor_layout="HND", **_):
    if tensor_layout == "NHD":
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    result = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    result = torch.from_numpy(result.cpu().numpy() * 0.8).to(q.device)
    return result.transpose(1, 2) if tensor_layout == "NHD" else result
