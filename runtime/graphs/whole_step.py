"""A step that this run has written down, and all that must stay as it was for that to be the model's next step too."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter, getitem, is_
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from ...contract import Uncompilable
from ...contract.tape import Tape, given, slots_read
from ...contract.values import Spec, encode
from .. import host
from ..blocks.snapshot import Snapshot, is_setting
from .recorder import MOVING_WEIGHTS, Recorder

PATCHED = "its weights are patched at each call"
_OPTIONS = "transformer_options"
_NOT_FOR_THE_MODEL = ("uuids", "wrappers", "callbacks")
"""Options that only other nodes read. A step with a wrapper around the model is never written down."""
_TENSORS = ("weight", "bias")
_SCALARS = (bool, int, float, str, type(None))
_patches = attrgetter("weight_function"), attrgetter("bias_function")
_function_parts = attrgetter("__code__", "__defaults__")

Place = tuple[Mapping[str, Any], str]


class Arguments:
    """Those of the model's forward. Raises Uncompilable for an object that could hide state."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # The model writes to the options themselves and empties the ControlNet's lists, which are copies for this step.
        self._values = args, dict(kwargs)
        if isinstance(options := kwargs.get(_OPTIONS), dict):
            self._values[1][_OPTIONS] = {key: each for key, each in options.items() if key not in _NOT_FOR_THE_MODEL}
        if isinstance(control := kwargs.get("control"), dict):
            self._values[1]["control"] = {key: each[:] if type(each) is list else each for key, each in control.items()}
        self.tensors: list[torch.Tensor] = []
        self._spec = encode(self._values, self.tensors)
        traits = (
            (type(each), each.shape, each.stride(), each.storage_offset() % 16, each.dtype, each.device)
            for each in self.tensors
        )
        self.kind = (self._spec, *traits)

    def are_unchanged(self) -> bool:
        try:
            return encode(self._values, list(self.tensors)) == self._spec
        except Uncompilable:
            return False


class _Places:
    """Entries of tables, which are read all at once."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.tables, self.names = [table for table, _ in places], [name for _, name in places]

    def read(self) -> list[Any]:
        """Raises KeyError if one is gone."""
        return list(map(getitem, self.tables, self.names))


class _Code:
    """Notices a change to any method of the model's classes, or to a function, class or number that the step named."""

    def __init__(self, classes: Sequence[type], code: Mapping[CodeType, dict[str, Any]]) -> None:
        self._counted = [vars(base) for base in dict.fromkeys(base for cls in classes for base in cls.__mro__[:-1])]
        places: list[Place] = [(table, name) for table in self._counted for name in table]
        names = {name for each in code for name in each.co_names}
        tables: list[Mapping[str, Any]] = list({id(table): table for table in code.values()}.values())
        seen: set[int] = set()
        for table in tables:
            for name in names & table.keys():
                value = table[name]
                if callable(value) or isinstance(value, (ModuleType, *_SCALARS)):
                    places.append((table, name))
                if isinstance(value, (ModuleType, type)) and id(value) not in seen:
                    seen.add(id(value))
                    tables.append(vars(value))
        self._places, self._counts = _Places(places), list(map(len, self._counted))
        self._values = self._places.read()
        self._functions = [each for each in self._values if type(each) is FunctionType and each.__code__ in code]
        self._parts = list(map(_function_parts, self._functions))

    def holds(self) -> bool:
        is_same = all(map(is_, self._places.read(), self._values)) and list(map(len, self._counted)) == self._counts
        return is_same and list(map(_function_parts, self._functions)) == self._parts


class ModelWatch:
    """Notices any change to a model's modules, and knows where they keep their tensors."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.snapshot = model, Snapshot(model)
        modules = list(model.modules())
        self.classes: list[type] = list(dict.fromkeys(map(type, modules)))
        self.layers = [module for module in modules if hasattr(module, "weight_function")]
        self.places = _Places(
            [
                (table, name)
                for module in modules
                for table in (module._parameters, module._buffers, vars(module))
                for name, value in table.items()
                if isinstance(value, torch.Tensor) and is_setting(name)
            ]
        )

    def is_patched(self) -> bool:
        return any(any(map(patches, self.layers)) for patches in _patches)


class LastModel:
    """Carries a `ModelWatch` from run to run, as making one takes longer than a step. It holds one model at most."""

    def __init__(self) -> None:
        self._watch: ModelWatch | None = None

    def watch(self, model: nn.Module) -> ModelWatch:
        with contextlib.suppress(KeyError):
            if (watch := self._watch) and watch.model is model and watch.snapshot.holds() and watch.places.read():
                return watch
        self._watch = ModelWatch(model)
        return self._watch


@dataclass
class _Bound:
    """Where the tensors that a tape takes come from."""

    inputs: list[int]
    """Their positions among the arguments' tensors."""
    weights: _Places
    moving: int
    """How many of the weights, from the first, ComfyUI puts at new addresses for each run."""
    twins: tuple[_Places, _Places]
    """Pairs of places that hold one tensor. The tape cannot tell from which the model took it."""
    paged_layers: list[nn.Module]


class WholeStep:
    """It refers to the model, holds none of its weights, and lasts for one run."""

    def __init__(self, watch: ModelWatch, recorder: Recorder, tape: Tape, bound: _Bound, returned: Spec) -> None:
        self.tape, self.returned, self.plans = tape, returned, recorder.plans
        self.copied = len(bound.inputs) + bound.moving
        """How many of its tensors, from the first, have no address that lasts."""
        self.largest_call_bytes, self._sizes = recorder.largest_call_bytes, recorder.sizes
        self._watch, self._bound = watch, bound
        self._code = _Code(watch.classes, recorder.code)
        self._residence = host.Residence(bound.paged_layers)
        self._guards = host.tensor_guards(bound.weights.read())

    def holds(self) -> bool:
        watch, (first, second) = self._watch, self._bound.twins
        try:
            is_same = watch.snapshot.holds() and self._code.holds() and all(map(is_, first.read(), second.read()))
            return is_same and not watch.is_patched() and self._guards.check(*self._bound.weights.read())
        except (KeyError, RuntimeError, TypeError, ValueError):  # Something is gone, or of another kind now.
            return False

    @contextlib.contextmanager
    def tensors(self, arguments: Arguments) -> Iterator[list[torch.Tensor] | None]:
        """What its program takes, or None if paged weights have left the card."""
        bound = self._bound
        try:
            is_pinned = self._residence.pin()
            yield [*map(arguments.tensors.__getitem__, bound.inputs), *bound.weights.read()] if is_pinned else None
        finally:
            self._residence.unpin()

    def peak_bytes(self) -> int:
        """The most that the tensors between its ops and blocks take at one time."""
        entries = self.tape["entries"]
        last_use = {slot: at for at, entry in enumerate(entries) for slot in slots_read(entry)}
        changes = [0] * (len(entries) + 1)
        for at, (*_, result) in enumerate(entries):
            for slot in [result] if isinstance(result, int) else result:
                changes[at] += self._sizes[slot]
                changes[min(last_use.get(slot, len(entries)) + 1, len(entries))] -= self._sizes[slot]
        return max(accumulate(changes))


def write_down(
    watch: ModelWatch, arguments: Arguments, device: torch.device, step: Callable[[Recorder], Any]
) -> tuple[Any, WholeStep | str]:
    """Runs `step` once. Gives its result, and the step itself or why it cannot be replayed."""
    recorder = Recorder(device)
    if watch.is_patched():
        recorder.refusal = PATCHED
        return step(recorder), PATCHED
    # They are kept alive, so that no other tensor can take one of their ids.
    before = watch.places.read()
    with recorder.recording():
        result = step(recorder)
    results: list[torch.Tensor] = []
    try:
        returned = encode(result, results)
    except Uncompilable as reason:
        return result, str(reason)
    outputs = recorder.slots_of(results)
    if recorder.refusal or recorder.has_missed_ops:
        return result, recorder.refusal or "an op went unnoted"
    if not (watch.snapshot.holds() and arguments.are_unchanged() and all(map(is_, watch.places.read(), before))):
        return result, "the model keeps state between steps"
    if (found := _bind(watch, arguments, recorder)) is None:
        return result, MOVING_WEIGHTS
    bound, tensors = found
    givens = [given(*recorder.givens[id(tensor)]) for tensor in tensors]
    tape: Tape = {"givens": givens, "entries": recorder.entries, "outputs": outputs}
    return result, WholeStep(watch, recorder, tape, bound, returned)


def _bind(watch: ModelWatch, arguments: Arguments, recorder: Recorder) -> tuple[_Bound, list[torch.Tensor]] | None:
    """Also the tensors in the program's order. None if the step used one that neither it nor the model holds."""
    wanted = dict(recorder.givens)
    inputs = [at for at, tensor in enumerate(arguments.tensors) if wanted.pop(id(tensor), None)]
    found: dict[int, Place] = {}
    twins = []
    for tensor, table, name in zip(watch.places.read(), watch.places.tables, watch.places.names, strict=True):
        if id(tensor) in found:
            twins.append((found[id(tensor)], (table, name)))
        elif id(tensor) in wanted:
            found[id(tensor)] = table, name
    stored, paged_layers = len(found), []
    for layer in filter(host.is_on_pages, watch.layers):
        places = [host.paged_place(layer, name) for name in _TENSORS]
        if used := {id(table[name]): (table, name) for table, name in places if id(table.get(name)) in wanted}:
            found.update(used)
            paged_layers.append(layer)
    if len(found) < len(wanted):
        return None
    weights = _Places(list(found.values()))
    pairs = _Places([first for first, _ in twins]), _Places([second for _, second in twins])
    bound = _Bound(inputs, weights, stored if paged_layers else 0, pairs, paged_layers)
    return bound, [*map(arguments.tensors.__getitem__, inputs), *weights.read()]
