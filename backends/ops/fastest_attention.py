"""Exact attention by the fastest of torch's CUDA kernels, where ComfyUI would have taken the first that fits."""

import functools
import importlib
import inspect
import logging
import math
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from torch.backends import cuda
from torch.nn import functional

from ...contract.code import is_stock
from ...contract.comparison import all_finite, compare
from ...contract.recording import may_wait_for_device
from .attention import SCHEMA, result_like, run_chosen_kernel

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, float | None], torch.Tensor]

COMFYUI = "comfyui"
MARGIN = 0.9
"""Another kernel must take less than this share of the time of ComfyUI's, so that noise decides nothing."""
_ROUNDS = 3
_ROUND_MS = 2.0
_MOST_REPEATS = 20
_LONG_MS = 50.0
"""One timing of such a call is steady enough."""

log = logging.getLogger("kiln")


def _cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None) -> torch.Tensor:
    return torch._scaled_dot_product_cudnn_attention(q, k, v, None, False, scale=scale)[0].transpose(1, 2).contiguous()


def _flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None) -> torch.Tensor:
    return torch._scaled_dot_product_flash_attention(q, k, v, scale=scale)[0].transpose(1, 2).contiguous()


def _efficient(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None) -> torch.Tensor:
    result = torch._scaled_dot_product_efficient_attention(q, k, v, None, False, scale=scale)
    return result[0].transpose(1, 2).contiguous()


def _comfyui(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None) -> torch.Tensor:
    return run_chosen_kernel(q, k, v, None, scale, False)


KERNELS: dict[str, Kernel] = {"flash": _flash, "cudnn": _cudnn, "efficient": _efficient, COMFYUI: _comfyui}


class Notes(Protocol):
    """Where choices outlast the process, so that a seed gives the same bits after a restart."""

    def chosen_kernel(self, case: str) -> str | None: ...

    def note_chosen_kernel(self, case: str, kernel: str) -> None: ...


@functools.cache
def _comfy() -> tuple[Any, Any]:
    return importlib.import_module("comfy.ldm.modules.attention"), importlib.import_module("comfy.ops")


class Chooser:
    def __init__(self) -> None:
        self.notes: Notes | None = None
        """None in the worker, which shares the card with a sampler and so cannot trust its timings."""
        self._chosen: dict[Hashable, str] = {}
        """The name of the fastest kernel for each range of sizes, and of the one to run for each exact case."""
        self._functions: tuple[Any, ...] = ()
        self._are_stock = False

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float | None,
        upcast: bool,
    ) -> torch.Tensor:
        """As `kiln::attention`. ComfyUI's PyTorch attention ignores `upcast` too."""
        if mask is not None or not self._is_torchs_attention():
            return run_chosen_kernel(q, k, v, mask, scale, upcast)
        enabled = cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
        case = q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, scale, enabled
        if (name := self._chosen.get((case, q.device))) is None:
            if not may_wait_for_device() or (name := self._choose(enabled, q, k, v, scale)) is None:
                return _comfyui(q, k, v, scale)
            self._chosen[case, q.device] = name
        return KERNELS[name](q, k, v, scale)

    def forget(self) -> None:
        """Each choice is looked up in the notes again, or else timed again."""
        self._chosen.clear()

    def _is_torchs_attention(self) -> bool:
        attention, ops = _comfy()
        chosen = attention.optimized_attention
        functions = chosen, ops.scaled_dot_product_attention, functional.scaled_dot_product_attention
        if functions != self._functions:
            self._are_stock = all(map(is_stock, functions)) and inspect.unwrap(chosen).__name__ == "attention_pytorch"
            self._functions = functions
        return self._are_stock

    def _choose(
        self, enabled: tuple[bool, ...], q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None
    ) -> str | None:
        """Kernels are timed once for a range of sizes, and the winner is compared with ComfyUI's at each new size.

        Returns None if these tensors can prove no kernel right.
        """
        if not (names := _able_kernels(q, k, v)):
            return COMFYUI
        about = f"{torch.cuda.get_device_name(q.device)}, torch {torch.__version__}, {_range_of(q, k, v)}, {enabled}"
        known = self._chosen.get(about) or (self.notes.chosen_kernel(about) if self.notes else None)
        if known is not None and known not in names:
            return COMFYUI
        if not all_finite([expected := _comfyui(q, k, v, scale)]):
            return None
        trial = _Trial(q, k, v, scale, expected)
        if known is not None:
            # A new timing would change the bits of the range's other sizes.
            return known if trial.is_right(known) else COMFYUI
        name = trial.fastest(names)
        if not trial.lacked_memory:
            self._chosen[about] = name
            if self.notes:
                self.notes.note_chosen_kernel(about, name)
        return name


def _range_of(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> str:
    """Sizes up to the same power of two count as one, since every prompt and picture has its own number of tokens."""
    batch, queries, keys = (1 << (size - 1).bit_length() for size in (q.shape[0], q.shape[2], k.shape[2]))
    heads = f"{q.shape[1]} on {k.shape[1]} heads of {q.shape[3]} and {v.shape[3]} in {q.dtype}"
    return f"{heads}, up to {batch} batches of {queries} queries and {keys} keys"


def _able_kernels(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[str]:
    """A direct call skips what torch and ComfyUI do around it: padding the heads, and splitting a huge batch."""
    if q.shape[3] % 8 or v.shape[3] % 8 or q.shape[0] > _comfy()[0].SDP_BATCH_LIMIT:
        return []
    call = cuda.SDPAParams(q, k, v, None, 0.0, False, False)
    able = cuda.can_use_flash_attention, cuda.can_use_cudnn_attention, cuda.can_use_efficient_attention
    return [name for name, is_able in zip(KERNELS, able, strict=False) if is_able(call)]


def milliseconds(run: Callable[[], torch.Tensor | None], repeats: int) -> float:
    """Of one run, by the card's clock. Infinite if it gives no result."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    if any(run() is None for _ in range(repeats)):
        return math.inf
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / repeats


class _Trial:
    """The kernels on the tensors of one call."""

    def __init__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None, expected: torch.Tensor
    ) -> None:
        self._arguments, self._expected = (q, k, v, scale), expected
        self._usual = COMFYUI
        """The kernel that ComfyUI takes, which shows by giving the very same bits."""
        self.lacked_memory = False

    def is_right(self, name: str) -> bool:
        if (result := self._run(name)) is None:
            return False
        if self._usual == COMFYUI and torch.equal(result, self._expected):
            self._usual = name
        return compare([result], [self._expected], []).acceptable

    def fastest(self, names: list[str]) -> str:
        right = list(filter(self.is_right, names))
        if not set(right) - {self._usual}:
            return self._usual
        times = {name: self._milliseconds(name, 1) for name in dict.fromkeys([self._usual, *right])}
        if (shortest := min(times.values())) < _LONG_MS:
            repeats = math.ceil(_ROUND_MS / max(shortest, _ROUND_MS / _MOST_REPEATS))
            # In turns, since a card's clock rises under load.
            rounds = [{name: self._milliseconds(name, repeats) for name in times} for _ in range(_ROUNDS)]
            times = {name: min(each[name] for each in rounds) for name in times}
        log.debug("Kiln: attention on %s takes, in ms: %s", tuple(self._expected.shape), times)
        best = min(times, key=times.__getitem__)
        return best if times[best] < MARGIN * times[self._usual] else self._usual

    def _milliseconds(self, name: str, repeats: int) -> float:
        return milliseconds(functools.partial(self._run, name), repeats)

    def _run(self, name: str) -> torch.Tensor | None:
        try:
            return KERNELS[name](*self._arguments)
        except Exception as error:
            self.lacked_memory |= isinstance(error, torch.OutOfMemoryError)
            log.debug("Kiln: the attention kernel %s is passed over: %s", name, error)
            return None


CHOOSER = Chooser()

# The pack can be imported twice in one process, under ComfyUI's name for it and under its own.
if not hasattr(torch.ops.kiln, "attention_fastest"):
    torch.library.define("kiln::attention_fastest", SCHEMA)
    torch.library.impl("kiln::attention_fastest", "CompositeExplicitAutograd", CHOOSER.attend)
    torch.library.register_fake("kiln::attention_fastest", result_like)

attention_fastest = torch.ops.kiln.attention_fastest.default
