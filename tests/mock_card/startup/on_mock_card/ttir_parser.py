"""Reads the text of Triton's first IR, as far as the interpreter needs it."""

import re

import ml_dtypes
import numpy as np

DTYPES = {
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "index": np.int64,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
}
NAME = r"%[\w$.-]+"
_STATEMENT = re.compile(r'(?:(%[^=]*?) = )?"?([\w.]+)"?(.*)')
_TYPE = re.compile(rf"(?:tensor<((?:\d+x)+))?(!tt\.ptr<)?({'|'.join(DTYPES)})\b")
_LOCATION = re.compile(r" loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")


class Op:
    """One statement, such as `%sum = arith.addf %a, %b : tensor<8xf32>`. The last type in it is its result's."""

    def __init__(self, line):
        results, full_name, self.text = _STATEMENT.match(line).groups(default="")
        self.name = full_name.rpartition(".")[2]
        first, _, count = results.partition(":")
        self.results = [f"{first}#{index}" for index in range(int(count))] if count else re.findall(NAME, results)
        self.operands = re.findall(rf"{NAME}(?:#\d+)?", self.text)
        # Each region is a list of ops. Only that of a reduction or scan names its arguments apart.
        self.regions, self.region_arguments = [], []
        self.shape, self.is_pointer, self.dtype = (), False, None
        if types := _TYPE.findall(self.text.rpartition(" : ")[2]):
            shape, pointer, element = types[-1]
            self.shape = tuple(map(int, shape.split("x")[:-1]))
            self.is_pointer, self.dtype = bool(pointer), np.dtype(DTYPES[element])

    def find(self, pattern):
        """The pattern's first group in the text after the op's name."""
        return re.search(pattern, self.text)[1]

    def number(self, attribute):
        return int(self.find(rf"{attribute} = (-?\d+)"))

    @property
    def first_word(self):
        return self.text.split()[0].rstrip(",")


def parse_function(text):
    """The op of a module's first function."""
    top = []
    open_ops = []
    for line in map(str.strip, _LOCATION.sub("", text).splitlines()):
        if not line or line.startswith("#"):
            continue
        if line.startswith("^"):
            open_ops[-1].region_arguments = re.findall(NAME, line)
        elif line.startswith("} else"):
            open_ops[-1].regions.append([])
        elif line.startswith("}"):
            open_ops.pop()
        else:
            op = Op(line)
            (open_ops[-1].regions[-1] if open_ops else top).append(op)
            if line.endswith("{"):
                op.regions.append([])
                open_ops.append(op)
    return top[0].regions[0][0]
