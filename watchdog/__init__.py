"""Runs any command under a deadline, a memory cap and a stall check, and says how it ended."""

from .child import Child
from .exits import describe_exit, reports_full_disk
from .memory import available_memory
from .outcome import Limits, Outcome, OutcomeKind, Usage
from .stacks import enable_stack_dumps
from .supervised import prepare_for_supervision

__all__ = [
    "Child",
    "Limits",
    "Outcome",
    "OutcomeKind",
    "Usage",
    "available_memory",
    "describe_exit",
    "enable_stack_dumps",
    "prepare_for_supervision",
    "reports_full_disk",
]
