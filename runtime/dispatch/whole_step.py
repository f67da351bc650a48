"""A step that has been written down, and all that must still be as it was for that to be the model's step."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter, getitem, is_
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import nn

from ...backends import Program
from ...contract import Uncompilable
from ...contract.values import Spec, encode
from .. import host
from ..blocks.layout import tensor_guards
from ..blocks.snapshot import Snapshot, class_tables
from .tape import Recorder

_OPTIONS = "transformer_options"
_NOT_FOR_THE_MODEL = ("uuids", "wrappers", "callbacks")
"""Options that only other nodes read. A step with a wrapper around the model is never written down."""
_TENSORS = ("weight", "bias")
_patches = attrgetter("weight_function"), attrgetter("bias_function")

Place = tuple[dict[str, Any], str]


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
        traits = ((type(each), each.shape, each.stride(), each.dtype, each.device) for each in self.tensors)
        self.kind = (self._spec, *traits)

    def are_unchanged(self) -> bool:
        try:
            return encode(self._values, list(self.tensors)) == self._spec
        except Uncompilable:
            return False


class _Names:
    """Notices when a name in one of these tables comes to mean another object, or begins or ceases to exist."""

    def __init__(self, places: Sequence[tuple[Mapping[str, Any], str]], counted: Sequence[Mapping[str, Any]]) -> None:
        self._tables, self._names = [table for table, _ in places], [name for _, name in places]
        self._counted, self._counts = counted, list(map(len, counted))
        self._values = list(map(getitem, self._tables, self._names))

    def hold(self) -> bool:
        try:
            is_same = all(map(is_, map(getitem, self._tables, self._names), self._values))
        except KeyError:
            return False
        return is_same and list(map(len, self._counted)) == self._counts


def _code_names(model: nn.Module, code: Mapping[CodeType, dict[str, Any]]) -> _Names:
    """The methods of the model's classes, and the functions, classes and flags that the code which ran could name."""
    classes = [table for cls in {*map(type, model.modules())} for table in (*class_tables(cls), vars(nn.Module))]
    places = [(table, name) for table in classes for name in table]
    names = {name for each in code for name in each.co_names}
    tables: list[Mapping[str, Any]] = list({id(table): table for table in code.values()}.values())
    seen: set[int] = set()
    for table in tables:
        for name in names & table.keys():
            value = table[name]
            if callable(value) or isinstance(value, ModuleType) or (name.isupper() and type(value) in (bool, str)):
                places.append((table, name))
            if isinstance(value, (ModuleType, type)) and id(value) not in seen:
                seen.add(id(value))
                tables.append(vars(value))
    return _Names(places, classes)


def _tensor_places(model: nn.Module) -> dict[int, tuple[nn.Module, Place]]:
    return {
        id(tensor): (module, (table, name))
        for module in model.modules()
        for table in (module._parameters, module._buffers, vars(module))
        for name, tensor in table.items()
        if isinstance(tensor, torch.Tensor)
    }


class WholeStep:
    """It refers to the model, and holds none of its weights."""

    def __init__(
        self,
        model: nn.Module,
        snapshot: Snapshot,
        recorder: Recorder,
        written: tuple[Program, list[int], list[int]],
        places: Mapping[int, tuple[nn.Module, Place]],
        returned: Spec,
    ) -> None:
        self.program, self.inputs_used, weights = written
        self.returned, self._snapshot = returned, snapshot
        self._surroundings = host.surroundings()
        self._names = _code_names(model, recorder.code)
        self._layers = [module for module in model.modules() if hasattr(module, "weight_function")]
        used = [places[weight] for weight in weights]
        self._tables, self._keys = [table for _, (table, _) in used], [key for _, (_, key) in used]
        paged = [layer for layer, (_, key) in used if key in (host.paged_place(layer, name)[1] for name in _TENSORS)]
        self._residence = host.Residence(list(dict.fromkeys(paged)))
        self._guards = tensor_guards(self._weights())
        self.is_compared = False
        """Whether it has given the model's own result for inputs other than those that it was written down with."""

    def holds(self, surroundings: host.Surroundings) -> bool:
        if surroundings != self._surroundings:
            return False
        try:
            is_same_model = self._snapshot.holds() and self._names.hold() and self._guards.check(*self._weights())
        except KeyError:
            return False
        return is_same_model and not _is_patched(self._layers)

    @contextlib.contextmanager
    def tensors(self, arguments: Arguments) -> Iterator[list[torch.Tensor] | None]:
        """What its program takes, or None if paged weights have left the card."""
        try:
            is_pinned = self._residence.pin()
            yield [*map(arguments.tensors.__getitem__, self.inputs_used), *self._weights()] if is_pinned else None
        finally:
            self._residence.unpin()

    def _weights(self) -> list[torch.Tensor]:
        return list(map(getitem, self._tables, self._keys))


def _is_patched(layers: Sequence[nn.Module]) -> bool:
    return any(any(map(patches, layers)) for patches in _patches)


def write_down(
    model: nn.Module, arguments: Arguments, device: torch.device, step: Callable[[Recorder], Any]
) -> tuple[Any, WholeStep | str]:
    """The step's result, and the step itself or why it cannot be replayed."""
    snapshot, places = Snapshot(model), _tensor_places(model)
    # Kept alive, so that no other tensor can take one of these ids.
    held = {key: table[name] for key, (_, (table, name)) in places.items()}
    recorder = Recorder(arguments.tensors, held, device)
    if _is_patched([module for module in model.modules() if hasattr(module, "weight_function")]):
        recorder.refusal = "its weights are patched at each call"
        return step(recorder), recorder.refusal
    with recorder.recording():
        result = step(recorder)
    outputs: list[torch.Tensor] = []
    try:
        returned = encode(result, outputs)
    except Uncompilable as reason:
        return result, str(reason)
    if (written := recorder.finish(outputs)) is None:
        return result, recorder.refusal
    if not (snapshot.holds() and arguments.are_unchanged() and _tensor_places(model).keys() == places.keys()):
        return result, "the model keeps state between steps"
    return result, WholeStep(model, snapshot, recorder, written, places, returned)
