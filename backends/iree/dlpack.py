"""Describes memory to IREE in a DLPack capsule that owns nothing.

torch's own capsules carry a deleter that takes the GIL. IREE calls it on one of its threads, possibly after the call
has returned, which deadlocks with a thread that holds the GIL and waits for IREE's, as the interpreter does at exit.
"""

import ctypes
from typing import Any

_NAME = b"dltensor"
_UNSIGNED = 1


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("type_bits", ctypes.c_uint8),
        ("type_lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_keep_forever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


class Describer:
    """One record serves every capsule: IREE copies it on import, and later looks only at its empty deleter."""

    def __init__(self) -> None:
        self._size = ctypes.c_int64()
        self._record = _ManagedTensor(
            ndim=1, type_code=_UNSIGNED, type_bits=8, type_lanes=1, shape=ctypes.pointer(self._size)
        )
        _keep_forever(self._record)

    def capsule(self, address: int, size: int) -> Any:
        """Good until the next one is made. The caller keeps the memory alive while IREE works on it."""
        self._record.data, self._size.value = address, size
        return _new_capsule(ctypes.addressof(self._record), _NAME, None)
