"""Writes down all that one step asks of torch and of artifacts, as a program that does it again without the model.

Only a step that is a plain function of its tensors can be written down. At the first sign that it is not, the
recorder gives up, and the step goes on as it would have.
"""

import contextlib
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakTensorKeyDictionary

from ...backends import Program
from ...contract.recording import without_collections
from ...contract.values import PLAIN_TENSORS
from .. import host
from ..blocks.call import aligned

_OPS = frozenset(
    """_to_copy to type_as clone contiguous copy_ fill_ zero_ cat concat concatenate stack repeat tile flip roll pad
    constant_pad_nd empty empty_like empty_strided zeros zeros_like ones ones_like full full_like new_empty new_zeros
    new_ones new_full scalar_tensor arange linspace meshgrid linear matmul mm bmm addmm einsum outer conv1d conv2d
    conv3d convolution cudnn_convolution layer_norm group_norm rms_norm softmax mean sum amax cumsum gelu silu silu_
    mish upsample_nearest2d upsample_nearest3d upsample_bilinear2d avg_pool2d pixel_shuffle pixel_unshuffle embedding
    detach_ _unsafe_view unsafe_split floor_divide rsub reciprocal""".split()  # noqa: SIM905
)
"""Beside views and pointwise ops. None draws random numbers, waits for the device or lets values decide sizes."""
_OWN_PACKAGE = __name__.rsplit(".", 3)[0]
_WATCHED_PACKAGES = frozenset({"comfy", "comfy_kitchen"})
_LIBRARIES = frozenset({"torch", "einops", "comfy_aimdo", "typing_extensions", *sys.stdlib_module_names} - {"random"})
_READS_MEMORY = frozenset({"tolist", "numpy", "data_ptr", "untyped_storage"})


class _RefusedError(Exception):
    pass


class Recorder(TorchDispatchMode):
    """It takes the place of `CudaGraphs` in the step's compiled calls."""

    def __init__(self, inputs: Sequence[torch.Tensor], weights: Collection[int], device: torch.device) -> None:
        """`weights` has the ids of all tensors that the model holds."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.refusal = ""
        self.code: dict[CodeType, dict[str, Any]] = {}
        """What ran of ComfyUI's code, each with its globals."""
        self._graph, self._device, self._held = Graph(), device, weights
        self._nodes = WeakTensorKeyDictionary()
        self._given = {id(tensor): index for index, tensor in enumerate(inputs)}
        self._inputs: dict[int, Node] = {}
        self._weights: dict[int, Node] = {}
        self._outside: set[Node] = set()
        """The nodes that may share memory with an input or a weight."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        if sys.getprofile() is not None:
            self.refusal = "a profiler is running"
            yield
            return
        # A collection would run other code's finalisers.
        with without_collections(), self:
            sys.setprofile(self._watch)
            try:
                yield
            finally:
                sys.setprofile(None)

    def finish(self, outputs: Sequence[torch.Tensor]) -> tuple[Program, list[int], list[int]] | None:
        """The program, and what it takes: the positions of the step's inputs, then the ids of the weights."""
        with self._giving_up():
            self._graph.output(list(map(self._node, outputs)))
        if self.refusal:
            return None
        for placeholder in reversed([*self._inputs.values(), *self._weights.values()]):
            if placeholder is not (first := next(iter(self._graph.nodes))):
                first.prepend(placeholder)
        function = GraphModule({}, self._graph).forward
        return lambda tensors: function(*tensors), list(self._inputs), list(self._weights)

    def run(self, program: Program, kind: Hashable, tensors: list[torch.Tensor], count: int) -> Sequence[torch.Tensor]:
        """One call of an artifact, whose own doings need no watching."""
        if self.refusal:
            return program(tensors)
        sys.setprofile(None)
        with _disable_current_modes():
            outputs = program(list(tensors))
            with self._giving_up():
                self._add(_as_function(program), (tensors,), {}, outputs, may_alias=False)
        if not self.refusal:
            sys.setprofile(self._watch)
        return outputs

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self.refusal:
            sys.setprofile(None)
            with self._giving_up():
                self._note(func, args, kwargs, result)
                sys.setprofile(self._watch)
        return result

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except _RefusedError as refusal:
            self.refusal = self.refusal or str(refusal)

    def _note(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = func.__name__.partition(".")[0]
        if name == "lift_fresh":
            # A tensor that Python has just made from its own numbers.
            with host.outside_allocation_record():
                self._add(_as_constant(result.clone()), (), {}, result, may_alias=False)
            return
        is_pointwise = torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags
        is_idle_dropout = name == "dropout" and not args[2]
        if func.namespace != "aten" or not (name in _OPS or func.is_view or is_pointwise or is_idle_dropout):
            raise _RefusedError(f"the model calls {func.name()} between its blocks")
        given: list[Any] = [
            *args,
            *map(kwargs.get, [parameter.name for parameter in func._schema.arguments[len(args) :]]),
        ]
        for parameter, value in zip(func._schema.arguments, given, strict=True):
            if parameter.alias_info and parameter.alias_info.is_write and self._node(value) in self._outside:
                raise _RefusedError("the model writes to an input or a weight")
        self._add(func, args, kwargs, result, may_alias=True)

    def _add(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, *, may_alias: bool) -> None:
        outside: set[int] = set()

        def as_argument(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if (node := self._node(value)) in self._outside and may_alias:
                outside.add(value.untyped_storage().data_ptr())
            return node

        arguments: Any = map_aggregate((args, kwargs), as_argument)
        call = self._graph.create_node("call_function", target, arguments[0], dict(arguments[1]), name="step")
        is_single = isinstance(result, torch.Tensor)
        if not (is_single or isinstance(result, (list, tuple))):
            raise _RefusedError("the model reads the values in a tensor")
        for index, tensor in enumerate([result] if is_single else result):
            self._require_plain(tensor)
            node = self._nodes[tensor] = call if is_single else self._graph.call_method("__getitem__", (call, index))
            if outside and tensor.untyped_storage().data_ptr() in outside:
                self._outside.add(node)

    def _node(self, tensor: torch.Tensor) -> Node:
        self._require_plain(tensor)
        if tensor not in self._nodes:
            if id(tensor) not in self._given and id(tensor) not in self._held:
                raise _RefusedError("its weights do not stay in place")
            node = self._nodes[tensor] = self._graph.placeholder(f"given{len(self._inputs) + len(self._weights)}")
            if id(tensor) in self._given:
                self._inputs[self._given[id(tensor)]] = node
            else:
                self._weights[id(tensor)] = node
            self._outside.add(node)
        found: Node = self._nodes[tensor]
        return found

    def _require_plain(self, tensor: Any) -> None:
        if type(tensor) not in PLAIN_TENSORS:
            raise _RefusedError(f"the model computes with a {type(tensor).__name__}")
        if tensor.device != self._device:
            raise _RefusedError("the model moves tensors between devices")

    def _watch(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "call" and (event != "c_call" or function.__name__ not in _READS_MEMORY):
            return
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if module.startswith(f"{_OWN_PACKAGE}.") or (event == "call" and package in _LIBRARIES):
            return
        if event == "c_call":
            self.refusal = "the model reads the values in a tensor"
        elif package in _WATCHED_PACKAGES:
            self.code[frame.f_code] = frame.f_globals
        elif not module.startswith("namedtuple_"):
            self.refusal = "other code takes part in the step"
        if self.refusal:
            sys.setprofile(None)


def _as_function(program: Program) -> Program:
    def artifact(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        return program(aligned(tensors))

    return artifact


def _as_constant(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    def constant() -> torch.Tensor:
        return tensor.clone()

    return constant
