"""Runs that last for one execution of a node. Every model but a sampler's own takes its steps through here."""

import asyncio
import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

from comfy_execution.utils import CurrentNodeContext
from torch import nn

from .. import host
from ..dispatch.run import Run
from ..engine import engine
from ..options import NodeOptions
from ..shield import Original
from ..subjects import CONTROLNET, UPSCALER, Subject
from .attachment import Attachment, intercept


class _RunningNode(threading.local):
    def __init__(self) -> None:
        self.context: object = None
        self.runs: dict[tuple[nn.Module, NodeOptions], Run] = {}
        self.in_step: set[nn.Module] = set()
        self.swaps: dict[nn.Module, ExitStack] = {}


_node = _RunningNode()


def follow_nodes() -> None:
    intercept(CurrentNodeContext, "__exit__", _leave)


def _leave(leave: Original, context: Any, /, *exception: Any) -> Any:
    _end_node()
    return leave(context, *exception)


def is_in_node() -> bool:
    """False on other threads, such as those of several GPUs, whose calls Kiln only passes on."""
    try:
        prompt = asyncio.get_running_loop()
    except RuntimeError:
        return False
    if (context := host.running_node()) != _node.context:
        _end_node()
        _node.context = context
        # After an error in Kiln's own code the node's end goes unseen. The prompt's event loop still gets to this.
        prompt.call_soon(_end_node)
    return context is not None


def swaps_until_node_ends(network: nn.Module) -> ExitStack:
    """An empty stack. What an earlier one held for this network is undone."""
    if earlier := _node.swaps.get(network):
        earlier.close()
    return _node.swaps.setdefault(network, ExitStack())


def finish_runs(*, within_sampler: bool = True) -> None:
    """Those that are not in a step. Without `within_sampler`, a sampler's ControlNets and patches go on too."""
    for key, run in list(_node.runs.items()):
        if key[0] not in _node.in_step and (within_sampler or not run.subject.runs_within_sampler):
            _node.runs.pop(key).finish()


def _end_node() -> None:
    if _node.context is None or _node.in_step:
        return
    _node.context = None
    while _node.swaps:
        _node.swaps.popitem()[1].close()
    finish_runs()
    engine().journal.ledger.end_node()


def run_step(
    subject: Subject,
    attachment: Attachment,
    network: nn.Module,
    function: Callable[[], Any],
    workload: Hashable,
    *,
    is_repeatable: bool = True,
) -> Any:
    """Gives what `function` gives, which runs `network` once. A call within one of its steps is part of that step."""
    if network in _node.in_step or not is_in_node():
        return function()
    run = _node.runs.get(key := (network, attachment.node))
    # A video's frames may take an hour in one node, and the later ones should use what was built meanwhile.
    if not subject.runs_within_sampler and (run is None or run.has_outlived_its_builds()):
        finish_runs(within_sampler=False)
    if key not in _node.runs:
        _node.runs[key] = _start(subject, attachment, network)
    _node.in_step.add(network)
    try:
        return _node.runs[key].run_step(network, function, workload, is_repeatable=is_repeatable)
    finally:
        _node.in_step.remove(network)


def _start(subject: Subject, attachment: Attachment, network: nn.Module) -> Run:
    return engine().start_run(
        subject,
        attachment.node,
        network,
        may_unload=not (subject.runs_within_sampler or network in _node.swaps or subject is UPSCALER),
        # A Control-LoRA drops its whole model after sampling, to free the VRAM.
        kept_blocks=None if subject is CONTROLNET else attachment.blocks,
        kept_flops=attachment.flops,
        last_model=attachment.last_model if subject is UPSCALER else None,
    )


def sizes_of(*arguments: Any) -> Hashable:
    """Equal for calls that take equally long."""
    return tuple(value if isinstance(value, int) else _size_of(value) for value in arguments)


def _size_of(value: Any) -> Hashable:
    if isinstance(value, dict):
        return tuple(map(_size_of, value.values()))
    if isinstance(value, (list, tuple)):
        return len(value), *map(_size_of, value[:1])
    return getattr(value, "shape", None)
