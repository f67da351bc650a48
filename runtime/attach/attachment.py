"""What Kiln leaves on ComfyUI's objects. They keep their classes, which other packs ask for exactly."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ..blocks.block import Block
from ..dispatch.flop_share import StepFlops
from ..graphs.whole_step import LastModel
from ..options import NodeOptions
from ..shield import shielded

KEY = "kiln_attachment"
"""Its name as an attribute, as an extra argument, and among a patcher's attachments."""


class Attachment:
    def __init__(self, node: NodeOptions) -> None:
        self.node = node
        self.blocks: dict[nn.Module, Block] = {}
        """Kept from run to run. They refer to the model, so they live with the object that holds it anyway."""
        self.last_model = LastModel()
        self.flops: StepFlops = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Packs copy what is on a wire and in `model_options`, some at every step. A copy has the options alone."""
        return type(self), (self.node,)


def intercept(cls: type, name: str, handler: Callable[..., Any], keyword: str = "") -> None:
    """From now on `handler(original, instance, *args, **kwargs)` runs in place of this method of the class.

    It must pass on unchanged the calls that carry no attachment. A method that was set on an instance would go on
    calling that instance from each of its copies, and a subclass would change its type. An argument named `keyword`
    is for the handler alone.
    """
    method = getattr(cls, name)
    if getattr(method, "kiln_handler", None) is handler:
        return

    @functools.wraps(method)
    def intercepted(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        handle = functools.partial(handler, **{keyword: kwargs.pop(keyword)}) if keyword in kwargs else handler
        return shielded(handle, method, instance, *args, **kwargs)

    vars(intercepted).update(kiln_handler=handler, kiln_inner=method)
    setattr(cls, name, intercepted)
