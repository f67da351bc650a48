"""Counts what torch's ops would cost on a card, while they run on the host."""

import math
from dataclasses import dataclass, field

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten

_UNWRITTEN = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
_WAITING = {aten.item, aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.allclose, aten.nonzero}
_WAITING_METHODS = {torch.Tensor.cpu, torch.Tensor.tolist, torch.Tensor.numpy}
_CONVOLUTIONS = {aten.conv2d, aten.conv3d, aten.convolution, aten.cudnn_convolution}
_PRODUCTS = {aten.linear, aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
_POISON = 0xFF  # NaN in every float type


@dataclass
class Launch:
    name: str
    bytes_moved: int
    programs: int | None = None
    """The thread blocks of a Triton kernel. A library chooses its own."""


@dataclass
class Counts:
    kernels: list[Launch] = field(default_factory=list)
    allocations: int = 0
    driver_queries: int = 0
    synchronisations: int = 0

    @property
    def launches(self):
        return len(self.kernels)

    @property
    def bytes_moved(self):
        return sum(kernel.bytes_moved for kernel in self.kernels)


class Memory:
    """The buffers that were allocated during a count, so that a kernel's raw addresses can be checked."""

    def __init__(self):
        self._buffers = []

    def add(self, storage):
        self._buffers.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes(), StorageWeakRef(storage)))

    def check(self, name, first, end):
        for start, stop, storage in reversed(self._buffers):
            if start <= first < stop:
                assert not storage.expired(), f"{name} uses a buffer that was freed"
                assert end <= stop, f"{name} runs {end - stop} bytes past its buffer"
                return


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _bytes(*tensors):
    """What is broadcast is read once."""
    return sum(
        tensor.element_size()
        * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in tensors
    )


def _is_channels_last(tensor):
    return tensor.movedim(1, -1).is_contiguous()


def _convolution(image, filters, bias, result):
    """Tensor cores want channels last, so cuDNN transposes whatever is not. torch then adds the bias by itself."""
    launches = [Launch("convolution", _bytes(image, filters, result))]
    launches += [
        Launch("transpose", 2 * _bytes(each)) for each in (image, filters, result) if not _is_channels_last(each)
    ]
    return launches if bias is None else [*launches, Launch("bias", 2 * _bytes(result))]


def _launches(op, args, kwargs, results):
    """One that reads the operands and writes the results, but for the two ops whose CUDA forms take several."""
    if op.overloadpacket in _CONVOLUTIONS:
        bias = args[2] if len(args) > 2 and isinstance(args[2], torch.Tensor) else None
        return _convolution(*args[:2], bias, results[0])
    if op.overloadpacket is aten.group_norm:
        size = _bytes(args[0])
        copy = [] if args[0].is_contiguous() else [Launch("contiguous", 2 * size)]
        return [*copy, Launch("moments", size), Launch("scale and shift", 0), Launch("group_norm", 2 * size)]
    read = _tensors(args[1:] if op.overloadpacket is aten.copy_ else (args, {**kwargs, "out": None}))
    return [Launch(op.overloadpacket.__name__, _bytes(*read, *results))]


class OpCounter(TorchDispatchMode):
    """Use it in inference mode, where `linear` or `rms_norm` arrives whole, and not in its parts for the CPU."""

    def __init__(self, counts, memory, computes=True):
        super().__init__()
        self._counts, self._memory, self._computes = counts, memory, computes

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        known = {tensor.untyped_storage()._cdata for tensor in _tensors((args, kwargs))}
        returned = op(*args, **kwargs) if self._computes else _without_matrix_work(op, args, kwargs)
        results = _tensors(returned)
        fresh = [tensor.untyped_storage() for tensor in results if tensor.untyped_storage()._cdata not in known]
        fresh = [storage for storage in fresh if storage.nbytes()]
        self._counts.allocations += len(fresh)
        self._counts.synchronisations += op.overloadpacket in _WAITING
        for storage in fresh:
            self._memory.add(storage)
        if op.overloadpacket in _UNWRITTEN:
            for storage in fresh if self._computes else ():
                storage.fill_(_POISON)
        elif fresh or (op._schema.is_mutable and torch.Tag.inplace_view not in op.tags and not _is_idle(op, args)):
            self._counts.kernels += _launches(op, args, kwargs, results)
        return returned


def _without_matrix_work(op, args, kwargs):
    if op.overloadpacket is aten.scaled_dot_product_attention:
        return torch.zeros_like(args[0])
    if op.overloadpacket not in _CONVOLUTIONS | _PRODUCTS:
        return op(*args, **kwargs)
    if "out" in kwargs:
        return kwargs["out"]
    shaped = op(*tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args), **kwargs)
    if op.overloadpacket in _CONVOLUTIONS and not (args[0].is_contiguous() and args[1].is_contiguous()):
        return args[0].new_empty(shaped.movedim(1, -1).shape).movedim(-1, 1)
    return args[0].new_empty(shaped.shape)


def _is_idle(op, args):
    return op.overloadpacket is aten.dropout_ and not args[2]


class OnHost(TorchFunctionMode):
    """Puts in host memory what is asked for on the card, and notes what is fetched from it."""

    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self._counts.synchronisations += function in _WAITING_METHODS
        if function is torch.device:
            return function(*args, **kwargs or {})
        args, kwargs = tree_map(_host_for_card, (args, kwargs or {}), is_leaf=lambda value: type(value) is torch.Size)
        return function(*args, **kwargs)


def _host_for_card(value):
    is_card = isinstance(value, torch.device | str) and str(value).partition(":")[0] == "cuda"
    return torch.device("cpu") if is_card else value
