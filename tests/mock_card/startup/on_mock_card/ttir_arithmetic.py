"""Triton's elementwise ops, in NumPy. One that is not listed has the name of a NumPy function."""

import numpy as np
import scipy.special


def _unsigned(array):
    return array if array.dtype == bool else array.view(f"u{array.itemsize}")


def _on_unsigned(function):
    return lambda *arrays: function(*map(_unsigned, arrays))


def _divide_toward_zero(dividend, divisor):
    # Lanes that a mask leaves out may divide by zero.
    return (dividend - np.fmod(dividend, divisor)) // np.where(divisor == 0, 1, divisor)


def _select(condition, chosen, other):
    # The condition may be a scalar beside tensors.
    return np.where(condition.reshape(*condition.shape, *[1] * (chosen.ndim - condition.ndim)), chosen, other)


_CASTS = ("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi", "fptoui", "fp_to_fp", "index_cast")
_FUNCTIONS = {
    **dict.fromkeys(_CASTS, np.asarray),
    **dict.fromkeys(("extui", "uitofp"), _unsigned),
    **dict.fromkeys(("addf", "addi"), np.add),
    **dict.fromkeys(("subf", "subi"), np.subtract),
    **dict.fromkeys(("mulf", "muli"), np.multiply),
    **dict.fromkeys(("divf", "precise_divf", "fast_divide", "div"), np.divide),
    **dict.fromkeys(("remf", "remsi"), np.fmod),
    **dict.fromkeys(("absf", "absi"), np.abs),
    **dict.fromkeys(("maximumf", "maxsi"), np.maximum),
    **dict.fromkeys(("minimumf", "minsi"), np.minimum),
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
    "negf": np.negative,
    "divsi": _divide_toward_zero,
    "divui": _on_unsigned(np.floor_divide),
    "remui": _on_unsigned(np.remainder),
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "shrui": _on_unsigned(np.right_shift),
    "select": _select,
    "clampf": np.clip,
    "fma": lambda first, second, addend: first * second + addend,
    "rsqrt": lambda array: 1 / np.sqrt(array),
    "precise_sqrt": np.sqrt,
    "fast_exp": np.exp,
    "erf": scipy.special.erf,
    "pow": np.power,
    "nearbyint": np.rint,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def elementwise(op, *operands):
    if op.name in ("cmpi", "cmpf"):
        compare = _COMPARISONS[op.first_word[-2:]]
        is_unsigned = op.name == "cmpi" and op.first_word.startswith("u")
        return (_on_unsigned(compare) if is_unsigned else compare)(*operands)
    name = _libdevice_name(op) if op.name == "extern_elementwise" else op.name
    function = _FUNCTIONS.get(name) or getattr(np, name, None)
    if function is None:
        raise NotImplementedError(f"the mock does not model Triton's {name}")
    return np.asarray(function(*operands)).astype(op.dtype, copy=False)


def _libdevice_name(op):
    """Without the suffixes for rounding and for fp32."""
    name = op.find(r'symbol = "__nv_(\w+)"').removesuffix("_rn")
    return name if name in ("erf", "isinf") else name.removesuffix("f")
