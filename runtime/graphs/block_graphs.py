"""Launches each compiled call as a CUDA graph, in steps that the host bounds and that cannot be replayed whole."""

import contextlib
from collections.abc import Hashable, Sequence

import torch

from ...contract.tape import of_one_call
from .. import host
from ..blocks.call import Call
from ..dispatch.region import Dispatch
from ..dispatch.step import Step
from ..planning.plan import Compiled
from .cuda_graphs import CALL_BYTES_PER_INPUT_BYTE, CudaGraphs, Key
from .recorder import MOVING_WEIGHTS
from .rehearsals import lack_of_rehearsal

_SIGHTINGS = 3
"""Calls with the same addresses, after which the weights count as staying put."""
_LEAST_WEIGHTS = 5
"""A lone layer takes fewer launches than copying its input and output does."""
_LARGEST_MOVING_BYTES = 1 << 16
"""Dynamic VRAM keeps small layers off its pages, and uploads them to new addresses for each run."""


class BlockGraphs:
    """The `Launcher` of one run."""

    unwatched = staticmethod(contextlib.nullcontext)

    def __init__(self, dispatch: Dispatch, graphs: CudaGraphs) -> None:
        self._dispatch, self._graphs = dispatch, graphs
        self._orders: dict[Hashable, tuple[list[int], list[int]]] = {}
        self.launches, self.obstacle = 0, ""
        self._settings: Hashable = None
        self.sighted: set[Key] = set()
        """The calls that found no graph."""

    def begin_step(self, step: Step) -> None:
        self._settings, step.launcher = host.arithmetic_settings(), self

    def run(
        self, plan: Compiled, call: Call, tensors: list[torch.Tensor], are_resident: bool
    ) -> Sequence[torch.Tensor]:
        program, graphs = plan.artifact.program, self._graphs
        assert program is not None
        if not (are_resident and plan.only_launches) or len(tensors) - len(call.tensors) < _LEAST_WEIGHTS:
            self.obstacle = self.obstacle if are_resident else MOVING_WEIGHTS
            return program(tensors)
        if (order := self._orders.get((program, call.form))) is None:
            order = self._orders[program, call.form] = _copied_and_fixed(tensors, len(call.tensors))
        inputs, weights = (list(map(tensors.__getitem__, positions)) for positions in order)
        key = graphs.key(program, (call.layout, len(inputs), self._settings), weights)
        if (outputs := graphs.replay(key, inputs)) is not None:
            self.launches += 1
            return outputs
        outputs = program(list(tensors))
        self.sighted.add(key)
        if graphs.is_due(key, _SIGHTINGS):
            need = CALL_BYTES_PER_INPUT_BYTE * sum(tensor.nbytes for tensor in call.tensors)
            tape = of_one_call(tensors, len(outputs))
            sources = sorted(range(len(tensors)), key=[*order[0], *order[1]].__getitem__)
            self.obstacle = lack_of_rehearsal(self._dispatch, [plan], tape, need) or graphs.record(
                key, lambda given: program([given[at] for at in sources]), inputs, weights, outputs, need
            )
            self._dispatch.step.is_steady = False
        return outputs


def _copied_and_fixed(tensors: Sequence[torch.Tensor], inputs: int) -> tuple[list[int], list[int]]:
    """The positions of the tensors that are copied into a graph's buffers, and of those that it reads in place."""
    limit = _LARGEST_MOVING_BYTES if host.has_dynamic_vram() else -1
    copied = [at for at, tensor in enumerate(tensors) if at < inputs or tensor.nbytes <= limit]
    return copied, [at for at in range(len(tensors)) if at not in copied]
