"""Stand-ins for a card's pages and streams, under ComfyUI's own paging code.

All work is done at once, but each stream knows what it has waited for. A read that a real card could do before its
copy has arrived gives NaN, as do pages that are not pinned when memory is reclaimed. A copy that could overtake a
kernel which still reads its target is listed in `faults`.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

# Not equal to the plain "cpu" that the weights are on, so ComfyUI pages them in.
CARD, HOST = torch.device("cpu", 0), torch.device("cpu")
PAGE = 4096
_NAN = 0xFF


class Stream:
    current = None

    def __init__(self, device=None):
        self.seen = {self: 0}

    def wait_stream(self, other):
        for stream, time in other.seen.items():
            self.seen[stream] = max(self.seen.get(stream, 0), time)

    @staticmethod
    @contextlib.contextmanager
    def as_context(stream):
        with mock.patch.object(Stream, "current", stream):
            yield


class Pages:
    """A model's address range. Only the pages below `room` can be had."""

    def __init__(self, size):
        self.memory, self.room, self.used = torch.full((size,), _NAN, dtype=torch.uint8), size, 0
        self.pins, self.serials, self.faults = [0] * (size // PAGE), [1] * (size // PAGE), 0

    def place(self, size):
        self.used += size
        return self, self.used - size, size

    def fault(self, start, size):
        self.faults += 1
        if start + size > self.room:
            return None
        for page in _pages(start, size):
            self.pins[page] += 1
        return bytes(self.serials[page] for page in _pages(start, size))

    def unpin(self, start, size):
        for page in _pages(start, size):
            self.pins[page] -= 1

    def reclaim(self):
        with _disable_current_modes():
            for page in (page for page, pins in enumerate(self.pins) if not pins):
                self.memory[page * PAGE :][:PAGE] = _NAN
                self.serials[page] += 1


def _pages(start, size):
    return range(start // PAGE, -(-(start + size) // PAGE))


class _Buffer:
    def __init__(self):
        self.memory = torch.empty(1 << 20, dtype=torch.uint8)

    def get(self, size, offset):
        return self, offset, size


class Lora:
    """As ComfyUI's `LowVramPatch`, it adds to the weight that it is given, in place."""

    is_lowvram_patch = True

    def __call__(self, weight):
        return weight.add_(0.01)

    def memory_required(self):
        return 0

    def prepare(self, *_, **__):
        pass

    clear_prepared = prepare


class PagedCard(TorchDispatchMode):
    """Within `in_use`, parameters are on the host and all other tensors on the card."""

    def __init__(self, *, has_streams=True):
        super().__init__()
        self.pages, self.compute, self.has_streams = Pages(1 << 20), Stream(), has_streams
        self.faults, self.log, self._accesses = [], [], []
        self.weight_bytes_copied_by_compute = 0

    def page(self, model):
        """As ComfyUI's dynamic patcher marks the layers that it loads."""
        for layer in filter(lambda module: hasattr(module, "comfy_cast_weights"), model.modules()):
            size = sum(-(-weight.nbytes // 1024) * 1024 for weight in layer.parameters())
            size += 1024 * hasattr(layer.weight, "_params")  # A quantised weight's scale.
            layer.comfy_cast_weights, layer.seed_key, layer._pin_state = True, "layer", {"fast_disk": False}
            layer._v, layer._v_signature = self.pages.place(size), None

    @contextlib.contextmanager
    def in_use(self):
        from comfyui_kiln.runtime.host import streams

        # ComfyUI waits for the device between two runs.
        self._accesses.clear()
        management = {
            "is_device_cpu": lambda device: False,
            "current_stream": lambda device: self.compute,
            "NUM_STREAMS": 2 * self.has_streams,
            "STREAMS": {CARD: [self._offload_stream(), self._offload_stream()]},
            "stream_counters": {},
            "STREAM_CAST_BUFFERS": {},
            "STREAM_AIMDO_CAST_BUFFERS": {},
            "ensure_pin_registerable": lambda size: None,
        }
        with contextlib.ExitStack() as stack:
            for patch in (
                mock.patch.multiple("comfy.model_management", create=True, **management),
                mock.patch.multiple(streams, _usual={}, _free={}),
                mock.patch.object(Stream, "current", self.compute),
                mock.patch.object(
                    torch.Tensor, "device", property(lambda t: CARD if type(t) is torch.Tensor else HOST)
                ),
                *(_dynamic_vram() if has_dynamic_vram() else ()),
                self,
            ):
                stack.enter_context(patch)
            yield self

    def reclaim(self):
        """Dynamic VRAM waits for the kernels that read a page before it evicts the page."""
        self.pages.reclaim()
        pages = self.pages.memory.data_ptr()
        self._accesses = [each for each in self._accesses if each[3] or each[0].untyped_storage().data_ptr() != pages]

    def _offload_stream(self):
        stream = Stream()
        stream.as_context = Stream.as_context
        return stream

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name, stream = kwargs or {}, func.__name__.partition(".")[0], Stream.current
        if func.is_view or "empty" in name:
            return func(*args, **kwargs)
        stream.seen[stream] += 1
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        written = tensors[:1] if name.endswith("_") else []
        read = tensors[1:] if name == "copy_" else tensors
        is_early = any(self._races(stream, each, with_reads=False) for each in read)
        if any(self._races(stream, each, with_reads=True) for each in written):
            self.faults.append(f"{name} could overtake other work on its target")
        if name in ("copy_", "clone"):
            self.log.append(("copy", stream, dict(stream.seen)))
            self.weight_bytes_copied_by_compute += read[0].nbytes * (stream is self.compute)
        elif name in ("addmm", "linear"):
            self.log.append(("product", stream, dict(stream.seen)))
        result = func(*args, **kwargs)
        # Holding the tensors keeps their addresses from being used again.
        self._accesses += [(each, stream, stream.seen[stream], False) for each in read]
        self._accesses += [(each, stream, stream.seen[stream], True) for each in written]
        return result.fill_(torch.nan) if is_early else result

    def _races(self, stream, tensor, *, with_reads):
        start = tensor.data_ptr()
        return any(
            stream.seen.get(by, 0) < time
            and (is_write or with_reads)
            and other.data_ptr() < start + tensor.nbytes
            and start < other.data_ptr() + other.nbytes
            for other, by, time, is_write in self._accesses
        )


def has_dynamic_vram():
    import comfy.ops

    return hasattr(comfy.ops, "cast_modules_with_vbar")


def _dynamic_vram():
    import comfy.model_prefetch  # noqa: F401

    def as_tensor(place, device):
        owner, start, size = place
        return owner.memory[start : start + size]

    return (
        mock.patch("comfy_aimdo.vram_buffer.VRAMBuffer", lambda size, index: _Buffer()),
        mock.patch("comfy_aimdo.torch.aimdo_to_tensor", as_tensor),
        mock.patch.multiple("comfy.pinned_memory", get_pin=lambda *_, **__: None, pin_memory=lambda *_, **__: None),
    )
