"""Runs a block as a pure function of its inputs and weights: once in eager, watched, and once for export."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..backends.ops.int8 import with_int8_copies
from ..backends.ops.opaque_linear import CALL_LAYERS
from ..contract import Uncompilable
from ..contract.carry import Position, Window, find_carry, with_carry
from ..contract.chunk_state import call_with_state
from ..contract.messages import STORED, Casts, Guards, Request
from ..contract.values import decode, dtype_name, encode
from . import errors
from .attribute_watch import AttributeWatch
from .code_watch import CodeWatch
from .examples import empty_tensors, random_tensors, shared_weights
from .options import Reads, ValueNeeded
from .packed_layer import PackedLinear
from .size_guards import formula_in_sizes
from .skeleton import Skeleton
from .stand_ins import StandIns
from .torch_attention import EfficientAttention
from .upscalers import masks_in_graph, set_seedvr_limit

_READS_VALUES = "what it does depends on the values in its tensors"


class Function(torch.nn.Module):
    """Keeps the block out of export's sight, which would otherwise take its weights for constants."""

    def __init__(self, function: Callable[..., tuple[torch.Tensor, ...]]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._function(*tensors)


class Trace:
    def __init__(self, request: Request, *, is_fake: bool = False, shares_weights: bool = False) -> None:
        """With `is_fake` its tensors have no data, and the device is never touched."""
        self.device = device = torch.device(request["device"])
        self._is_fake = is_fake
        self.tensor_mode: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        """Ops on this trace's tensors must run within it."""
        if is_fake:
            # As in export, a value that is read becomes a symbol, and only a branch on it is an error.
            self.tensor_mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
            with self.tensor_mode:
                self.inputs = empty_tensors(request["inputs"], device)
                self.weights = empty_tensors(request["weights"], device)
        else:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            make_weights = shared_weights if shares_weights else functools.partial(random_tensors, weights=True)
            self.weights = make_weights(request["weights"], device)
            self.inputs = random_tensors(request["inputs"], device, weights=False)
        self._call = request["call"]
        self._takes_indices = any(tensor.dtype in (torch.int32, torch.int64) for tensor in self.inputs)
        self._skeleton = Skeleton(request["skeleton"], device)
        set_seedvr_limit()
        if not is_fake:
            self.weights = self._skeleton.plausible(self.weights)
        packed = [owner for owner in self._skeleton.owners if isinstance(owner, PackedLinear)]
        self.has_packed_layers = bool(packed)
        self.has_rounding_layers = any(layer.rounds_input for layer in packed)
        CALL_LAYERS.set(self._skeleton.opaque_layers)
        # An attention override would miss what the server sets only after the call.
        self._reads = Reads(request["options"], may_write=not request["opaque_attention"])
        self._stand_ins = StandIns(request["opaque_attention"], self._skeleton.paths, self._skeleton.described)
        self._attributes = AttributeWatch(self._skeleton.described)
        self._code = CodeWatch()
        self._code_guards: list[tuple[str, str, str]] = []
        self.results: dict[str, Any] = {}
        """How to turn the flat outputs back into what the block returns, and which inputs and options it sets."""

    def run_eager(self) -> tuple[torch.Tensor, ...]:
        with self._stand_ins.installed():
            try:
                outputs = self._run_revealing_options()
                self._code.refuse_pack_state()
                return outputs
            finally:
                classes = {type(part) for part in self._skeleton.module.modules()}
                values = [self._call, *(spec for *_, spec in self._attributes.guards())]
                self._code_guards = self._code.guards(classes, values, self._stand_ins.marks)

    @contextlib.contextmanager
    def eager(self) -> Iterator[Callable[[], object]]:
        """The bare block, to be timed. Call `run_eager` first."""
        inputs = [tensor.clone() for tensor in self.inputs]
        options = self._reads.options()

        def run() -> object:
            # Fresh lists each time, since a block that carries state moves on in them.
            args, kwargs = decode(self._call, inputs, options)
            return self._forward(args, kwargs)

        with self._stand_ins.installed():
            yield run

    def export(self, dynamic: list[list[int]]) -> torch.export.ExportedProgram:
        tensors = (*self.inputs, *self.weights)
        shapes = torch.export.ShapesCollection()
        for tensor, dimensions in zip(self.inputs, dynamic, strict=True):
            shapes[tensor] = dict.fromkeys(dimensions, torch.export.Dim.AUTO)
        try:
            with self._stand_ins.installed():
                exported = torch.export.export(
                    Function(self._run), tensors, dynamic_shapes=shapes if any(dynamic) else None, strict=False
                )
        except ValueNeeded as needed:
            raise Uncompilable(f"it uses {' '.join(needed.path)} only while it is traced") from None
        except Exception as error:
            if errors.depends_on_data(error):
                raise Uncompilable(_READS_VALUES) from error
            raise
        if exported.constants:
            raise Uncompilable("it makes tensors from Python data")
        return exported

    def weights_for_program(self, int8_copies: Sequence[int]) -> list[torch.Tensor]:
        with self.tensor_mode:
            return with_int8_copies([*self.inputs, *self.weights], int8_copies)[len(self.inputs) :]

    def guards(self) -> Guards:
        return {
            **self._reads.guards(self._code.literals()),
            "code": self._code_guards,
            "attributes": self._attributes.guards(),
        }

    def casts(self, program: torch.export.ExportedProgram) -> Casts:
        """How the server must take the weights of ComfyUI's layers when these are offloaded or patched."""
        usual = next(dtype_name(tensor.dtype) for tensor in self.inputs if tensor.is_floating_point())
        weights = program.graph.find_nodes(op="placeholder")[len(self.inputs) :]
        in_use = [owner for owner, node in zip(self._skeleton.owners, weights, strict=True) if node.users]
        found: Casts = {}
        for layer in in_use:
            if hasattr(layer, "comfy_cast_weights") and getattr(layer, "weight", None) is not None:
                asked = [_widest(dtypes) for dtypes in zip(*self._stand_ins.casts[layer], strict=True)]
                if asked != [usual, usual]:
                    found[self._skeleton.described[layer][0]] = asked or None
        return found

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        block = self._skeleton.module
        with masks_in_graph(block, self.device):
            return call_with_state(block, block.forward, args, kwargs)

    def _run_revealing_options(self) -> tuple[torch.Tensor, ...]:
        while True:
            try:
                with self.tensor_mode, self._code.watching():
                    return self._run(*self.inputs, *self.weights)
            except ValueNeeded as needed:
                self._reads.reveal(needed.path)
            except (ArithmeticError, IndexError, RuntimeError, ValueError) as error:
                if self._is_due_to_values(error):
                    raise Uncompilable(_READS_VALUES) from error
                raise

    def _is_due_to_values(self, error: Exception) -> bool:
        if self._is_fake:
            return errors.depends_on_data(error)
        # Sizes and indices that it takes from a tensor are made up here.
        return (self._code.has_read_values or self._takes_indices) and errors.describe(error)["kind"] == "compiler"

    def _run(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The inputs that the block overwrites, with their new values, and then the other tensors that it returns."""
        # Artifacts must not write to their inputs. The compiler drops the copies that nothing writes to.
        inputs = [tensor.clone() for tensor in tensors[: len(self.inputs)]]
        self._skeleton.bind(tensors[len(self.inputs) :])
        options = self._reads.options()
        args, kwargs = decode(self._call, inputs, options)
        arguments = [*args, *kwargs.values()]
        if (carried := find_carry(arguments)) is not None:
            window, cursor = Window(arguments[carried]), [Position()]
            args, kwargs = with_carry(args, kwargs, carried, window, cursor)
            del arguments[carried : carried + 2]
        versions = [tensor._version for tensor in inputs]
        # Symbolic sizes cannot be encoded, and the eager run has already answered.
        watched = not torch.compiler.is_exporting()
        before = watched and (encode(arguments, list(inputs), options), self._skeleton.state())

        with self._attributes.watching(), EfficientAttention() if self._is_fake else contextlib.nullcontext():
            returned = self._forward(args, kwargs)

        if watched and (encode(arguments, list(inputs), options), self._skeleton.state()) != before:
            raise Uncompilable("it keeps state between calls")
        if carried is not None:
            returned = returned, window.slots, cursor[0].offset
        written = [index for index, tensor in enumerate(inputs) if tensor._version != versions[index]]
        known = list(inputs)
        if watched:
            self.results["written"] = written
        # Only the export tells a size that varies from a number.
        self.results["returned"] = encode(returned, known, formula=functools.partial(formula_in_sizes, inputs))
        self.results["options_set"] = self._reads.writes(tensors[: len(self.inputs)])
        return tuple(tensor.contiguous() for tensor in (*(inputs[index] for index in written), *known[len(inputs) :]))


def _widest(dtypes: tuple[Any, ...]) -> str:
    """The artifact casts it again for each use."""
    return STORED if None in dtypes else dtype_name(functools.reduce(torch.promote_types, dtypes))
