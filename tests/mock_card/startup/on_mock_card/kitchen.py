"""comfy-kitchen's CUDA extension links the runtime statically, and so cannot reach the mock.

RoPE, which most transformers call, gets a stand-in of one launch. The other functions fall to kitchen's eager backend.
"""

import torch
from comfy_kitchen.backends.eager import rope

from . import driver


def install(cuda):
    if not cuda.registry.is_available("cuda"):
        return
    cuda._C.apply_rope = _apply_rope
    offered = {name: limits for name, limits in cuda._build_constraints().items() if name.startswith("apply_rope")}
    cuda.registry.register(name="cuda", module=cuda, capabilities=offered)


def _apply_rope(query, angles, query_out, key, key_out, stream, split_half):
    driver.launch(stream)
    if not driver.has_values():
        return
    rotate = rope.apply_rope_split_half1 if split_half else rope.apply_rope1
    with driver.unseen(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        angles = torch.from_dlpack(angles)
        for source, target in ((query, query_out), (key, key_out)):
            if source is not None:
                torch.from_dlpack(target).copy_(rotate(torch.from_dlpack(source), angles))
