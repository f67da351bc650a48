"""Splits the module that Inductor generates into its kernels and one Python function that imports nothing."""

import ast
import builtins
import re
import symtable
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from .cpu.calls import NAMESPACE

_TUNED_OP = re.compile(rf"torch\.ops\.{NAMESPACE}\.(\w+)\.default\(")
_PYTHON_OP = re.compile(r"torch\.ops\.kiln\.(\w+)\.default\(")
_KERNEL_DECLARATION = re.compile(r'extern "C"[^;{]*?\bvoid\s+kernel\(')


@dataclass(frozen=True)
class WrapperSource:
    python: str
    """Defines `call(inputs)`."""
    cpp: str
    """All kernels in one translation unit, since reading the headers takes longer than compiling a kernel."""
    kernels: list[str]
    triton: dict[str, str]
    """The source of each GPU kernel, by name."""


def split_module(generated: str, provided_names: Collection[str], gpu_kernels: Mapping[str, str]) -> WrapperSource:
    """`gpu_kernels` has the sources of the kernels that the module defines as functions, and does not quote.

    Raises if `call` needs a global that is neither a kernel nor among `provided_names`.
    """
    module = ast.parse(generated)
    kernels, triton = {}, dict(gpu_kernels)
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "cpp_pybinding"), [types, code])):
                kernels[name] = _entry_point(name, ast.literal_eval(types), ast.literal_eval(code))
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "triton"), [_, code])):
                triton[name] = ast.literal_eval(code)

    call = next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name == "call")
    call.args.args = [argument for argument in call.args.args if argument.arg != "self"]
    call.body = [inner for statement in call.body for inner in _without_device_guard(statement)]
    python = _TUNED_OP.sub(rf"{NAMESPACE}.\1(", ast.unparse(call)) + "\n"
    python = _PYTHON_OP.sub(r"kiln_\1(", python)
    for name in triton:
        python = python.replace(f"{name}.run(", f"{name}(")
    if unknown := _globals_read(python) - {NAMESPACE, *kernels, *triton, *provided_names, *vars(builtins)}:
        raise NotImplementedError(f"Inductor's wrapper needs {', '.join(sorted(unknown))}, which Kiln does not provide")
    return WrapperSource(python, "\n".join(kernels.values()), list(kernels), triton)


def _without_device_guard(statement: ast.stmt) -> list[ast.stmt]:
    """Selecting the device takes as long as several launches. The loader does it, where it is not current already."""
    if isinstance(statement, ast.With) and ast.unparse(statement.items[0]).startswith("torch.cuda._DeviceGuard("):
        return [inner for inner in statement.body if not ast.unparse(inner).startswith("torch.cuda.set_device(")]
    return [statement]


def _globals_read(function_source: str) -> set[str]:
    (function,) = (
        table
        for table in symtable.symtable(function_source, "call", "exec").get_children()
        if table.get_name() == "call"
    )
    return {symbol.get_name() for symbol in function.get_symbols() if symbol.is_global()}


def _entry_point(name: str, types: list[str], code: str) -> str:
    body, found = _KERNEL_DECLARATION.subn(f"static void {name}_body(", code)
    if found != 1:
        raise NotImplementedError(f"Inductor's kernel {name} is declared in a form that Kiln does not know")
    parameters = ", ".join(f"{kind} a{index}" for index, kind in enumerate(types))
    arguments = ", ".join(f"a{index}" for index in range(len(types)))
    return (
        f"{body}\nKILN_ENTRY {name}({parameters}) {{ return message_of_failure([&] {{ {name}_body({arguments}); }}); }}"
    )
