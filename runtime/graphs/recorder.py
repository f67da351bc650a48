"""Writes down all that one step asks of torch and of artifacts, as a tape.

Only a step that is a plain function of its tensors can be written down. At the first sign that it is not, the
recorder gives up, and the step goes on as it would have.
"""

import contextlib
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch

from ...contract.packs import MODEL_PACKAGES
from ...contract.recording import without_collections
from ...contract.tape import ARTIFACT, CONSTANT, Entry
from ...contract.values import PLAIN_TENSORS, Spec, dtype_name
from .. import host
from ..blocks.call import CUDA_ALIGNMENT, Call
from ..blocks.on_pages import CAST_FROM
from ..planning.plan import Compiled

OTHER_CODE = "other code takes part in the step"
MOVING_WEIGHTS = "its weights do not stay in place"
_READS_VALUES = "the model reads the values in a tensor"
_OPS = frozenset(
    """_to_copy to type_as clone contiguous copy_ fill_ zero_ cat concat concatenate stack repeat tile flip roll pad
    constant_pad_nd empty empty_like empty_strided zeros zeros_like ones ones_like full full_like new_empty new_zeros
    new_ones new_full scalar_tensor arange linspace meshgrid linear matmul mm bmm addmm baddbmm einsum outer conv1d
    conv2d conv3d convolution cudnn_convolution layer_norm group_norm rms_norm softmax mean sum amax cumsum gelu silu
    silu_ mish upsample_nearest2d upsample_nearest3d upsample_bilinear2d avg_pool2d pixel_shuffle pixel_unshuffle
    embedding detach_ _unsafe_view unsafe_split floor_divide rsub reciprocal leaky_relu leaky_relu_ prelu""".split()  # noqa: SIM905
)
"""Beside views and pointwise ops. None draws random numbers, waits for the device or lets values decide sizes."""
_RANDOM_IF = {"dropout": 2, "scaled_dot_product_attention": 4}
"""Ops that draw random numbers only if the argument at this position is set."""
_LARGEST_CONSTANT = 1 << 16
_OWN_PACKAGE = __name__.rsplit(".", 3)[0]
_WATCHED_PACKAGES = frozenset({*MODEL_PACKAGES, "comfy_kitchen"})
_LIBRARIES = frozenset({"torch", "einops", "comfy_aimdo", "typing_extensions", *sys.stdlib_module_names} - {"random"})
_READS_MEMORY = frozenset({"tolist", "numpy", "data_ptr", "untyped_storage", "_to_dlpack", "_to_dlpack_versioned"})
_ON_HOST = -1
"""In place of a slot, for a tensor that the host has worked out from plain numbers while the step runs on a card."""


class _RefusedError(Exception):
    pass


def obstacle_in(plan: Compiled) -> str:
    """Why a step that calls this artifact cannot be written down, if it cannot."""
    if plan.artifact.calls_back:
        return "a block calls Python, as with SageAttention or a bypass LoRA"
    return "" if plan.artifact.takes_stored_weights else "its weights are packed or in 8 bits"


class Recorder(host.Observer):
    """It is the step's `Launcher` too."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.refusal = ""
        self.code: dict[CodeType, dict[str, Any]] = {}
        """What ran of ComfyUI's code, each with its globals."""
        self.entries: list[Entry] = []
        self.plans: list[Compiled] = []
        """One for each artifact, by its number on the tape."""
        self.calls = self.largest_call_bytes = 0
        self.givens: dict[int, tuple[int, torch.Tensor]] = {}
        """By id, the tensors that the step did not make, with their slots."""
        self.sizes: list[int] = []
        """By slot, the bytes that the step allocated for it."""
        self._device = device
        self._made: dict[int, tuple[int, weakref.ref[torch.Tensor]]] = {}
        self._views_of_givens: set[int] = set()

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

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Goes around Kiln's own work for a call, of which only what `run` is given belongs on the tape."""
        if self.refusal or host.active_modes()[-1:] != [self]:
            self._give_up(OTHER_CODE)
            yield
            return
        sys.setprofile(None)
        host.pop_mode()
        try:
            yield
        finally:
            host.push_mode(self)
            if not self.refusal:
                sys.setprofile(self._watch)

    def run(
        self, plan: Compiled, call: Call, tensors: list[torch.Tensor], are_resident: bool
    ) -> Sequence[torch.Tensor]:
        assert plan.artifact.program is not None
        outputs = plan.artifact.program(list(tensors))
        if obstacle := obstacle_in(plan) or ("" if are_resident else MOVING_WEIGHTS):
            self._give_up(obstacle)
        if not self.refusal:
            try:
                self._note_call(plan, call, tensors[len(call.tensors) :], outputs)
            except _RefusedError as refusal:
                self._give_up(str(refusal))
        return outputs

    def slots_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Those of the step's results, once it is over."""
        try:
            return list(map(self._slot, tensors))
        except _RefusedError as refusal:
            self._give_up(str(refusal))
            return []

    def observe(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if self.refusal:
            return
        watch = sys.getprofile()
        sys.setprofile(None)
        try:
            self._note_op(func, args, kwargs, result)
            sys.setprofile(watch)
        except _RefusedError as refusal:
            self._give_up(str(refusal))

    def _give_up(self, reason: str) -> None:
        self.refusal = self.refusal or reason
        self.givens.clear()

    def _note_call(
        self, plan: Compiled, call: Call, weights: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> None:
        slots, lengths, ambiguous = [], call.form.lengths, call.with_ambiguous_strides(call.tensors)
        # An artifact takes contiguous, aligned tensors, and the same ops give the same layouts each time.
        for at, tensor in enumerate(call.tensors):
            slot = self._empty_like(tensor) if at in lengths else self._slot(tensor)
            if at in ambiguous or not tensor.is_contiguous() or tensor.data_ptr() % CUDA_ALIGNMENT:
                form: dict[str, Spec] = {"memory_format": ("torch", "contiguous_format")}
                self.entries.append(("clone.default", [("slot", slot)], form, slot := self._new_slot(tensor.nbytes)))
            slots.append(slot)
        slots += map(self._weight_slot, weights)
        artifacts = [each.artifact for each in self.plans]
        if plan.artifact not in artifacts:
            self.plans.append(plan)
        number = [*artifacts, plan.artifact].index(plan.artifact)
        self.entries.append((ARTIFACT, (number, slots), {}, [self._result(each, each.nbytes) for each in outputs]))
        self.calls += 1
        self.largest_call_bytes = max(self.largest_call_bytes, sum(tensor.nbytes for tensor in call.tensors))

    def _weight_slot(self, weight: torch.Tensor) -> int:
        if (stored := vars(weight).get(CAST_FROM)) is None:
            return self._given_slot(weight)
        source, slot = self._given_slot(stored), self._new_slot(weight.nbytes)
        self.entries.append(("_to_copy.default", [("slot", source)], {"dtype": _spec_of_plain(weight.dtype)}, slot))
        return slot

    def _empty_like(self, tensor: torch.Tensor) -> int:
        """For an input that only carries a number, as its length."""
        keywords = {"dtype": _spec_of_plain(tensor.dtype), "device": _spec_of_plain(self._device)}
        slot = self._new_slot(tensor.nbytes)
        self.entries.append(("empty.memory_format", [("list", _spec_of_plain(len(tensor)))], keywords, slot))
        return slot

    def _note_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = func.__name__.partition(".")[0]
        is_pointwise = torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags
        is_idle = name in _RANDOM_IF and not any(args[_RANDOM_IF[name] :][:1])
        if func.namespace != "aten" or not (name in _OPS or func.is_view or is_pointwise or is_idle):
            raise _RefusedError(f"the model calls {func.name()} between its blocks")
        is_single = isinstance(result, torch.Tensor)
        if not (is_single or isinstance(result, (list, tuple))):
            raise _RefusedError(_READS_VALUES)
        results = [result] if is_single else result
        # What `lift_fresh` is given, Python has just made from its own numbers.
        read = [] if name == "lift_fresh" else list(_tensors_in([*args, *kwargs.values()]))
        if results and results[0].device != self._device and all(self._made_slot(each) == _ON_HOST for each in read):
            self._made.update({id(each): (_ON_HOST, weakref.ref(each)) for each in results})
            return
        if name == "lift_fresh":
            self._made[id(result)] = self._constant(result, self._device), weakref.ref(result)
            return

        def spec(value: Any) -> Spec:
            if isinstance(value, torch.Tensor):
                # A kernel takes a lone number from the host as an argument.
                return "slot", self._slot(value, stays_on_host=value.ndim == 0 and is_pointwise)
            if isinstance(value, (list, tuple)):
                return "list", *map(spec, value)
            return _spec_of_plain(value)

        specs, keywords = list(map(spec, args)), {key: spec(value) for key, value in kwargs.items()}
        lent = {each.untyped_storage().data_ptr() for each in read if self._is_lent(each)}
        parameters = func._schema.arguments
        for parameter, value in zip(
            parameters, [*args, *(kwargs.get(each.name) for each in parameters[len(args) :])], strict=True
        ):
            if parameter.alias_info and parameter.alias_info.is_write and any(map(self._is_lent, _tensors_in([value]))):
                raise _RefusedError("the model writes to an input or a weight")
        slots = [self._result(each, 0 if func.is_view else each.nbytes) for each in results]
        self._views_of_givens.update(
            slot for slot, each in zip(slots, results, strict=True) if each.untyped_storage().data_ptr() in lent
        )
        self.entries.append((func.__name__, specs, keywords, slots[0] if is_single else slots))

    def _is_lent(self, tensor: torch.Tensor) -> bool:
        """Whether its memory is that of an input or a weight."""
        return (slot := self._made_slot(tensor)) is None or slot in self._views_of_givens

    def _made_slot(self, tensor: torch.Tensor) -> int | None:
        slot, alive = self._made.get(id(tensor), (None, None))
        return slot if alive is not None and alive() is tensor else None

    def _slot(self, tensor: torch.Tensor, *, stays_on_host: bool = False) -> int:
        if (slot := self._made_slot(tensor)) == _ON_HOST:
            return self._constant(tensor, tensor.device if stays_on_host else self._device)
        if slot is not None:
            return slot
        self._require_plain(tensor)
        return self._given_slot(tensor)

    def _given_slot(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self.givens:
            self.givens[id(tensor)] = self._new_slot(0), tensor
        return self.givens[id(tensor)][0]

    def _constant(self, tensor: torch.Tensor, device: torch.device) -> int:
        if tensor.numel() > _LARGEST_CONSTANT or tensor.is_complex() or not tensor.numel():
            raise _RefusedError("the model makes a table on the host")
        slot = self._new_slot(tensor.nbytes)
        self.entries.append((CONSTANT, (tensor.tolist(), dtype_name(tensor.dtype), str(device)), {}, slot))
        return slot

    def _result(self, tensor: torch.Tensor, size: int) -> int:
        self._require_plain(tensor)
        self._made[id(tensor)] = (slot := self._new_slot(size)), weakref.ref(tensor)
        return slot

    def _new_slot(self, size: int) -> int:
        self.sizes.append(size)
        return len(self.sizes) - 1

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
            self.refusal = self.refusal or _READS_VALUES
        elif package in _WATCHED_PACKAGES:
            self.code[frame.f_code] = frame.f_globals
        elif not module.startswith("namedtuple_"):
            self.refusal = self.refusal or OTHER_CODE
        if self.refusal:
            sys.setprofile(None)


def _tensors_in(values: list[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(list(value))


def _spec_of_plain(value: Any) -> Spec:
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return "torch", str(value).removeprefix("torch.")
    if isinstance(value, torch.device):
        return "device", str(value)
    if value is None or type(value) in (bool, int, float, str):
        return type(value).__name__, value
    raise _RefusedError(f"the model hands an op a {type(value).__name__}")
