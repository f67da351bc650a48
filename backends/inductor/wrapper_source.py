"""Splits the module that Inductor generates into its kernels and one Python function that imports nothing."""

import ast
import builtins
import re
import symtable
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch.fx import Graph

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
    kernels: dict[str, str]
    """The kinds of each C++ kernel's parameters, by its name."""
    triton: dict[str, str]
    """The source of each GPU kernel, by name."""


def split_module(
    generated: str, provided_names: Collection[str], gpu_kernels: Mapping[str, str], dtypes: Mapping[str, str]
) -> WrapperSource:
    """`gpu_kernels` has the sources of the kernels that the module defines as functions, and does not quote.
    `dtypes` has the source of each buffer's dtype.

    Raises if `call` needs a global that is neither a kernel nor among `provided_names`.
    """
    module = ast.parse(generated)
    kernels, cpp, triton = {}, [], dict(gpu_kernels)
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "cpp_pybinding"), [types, code])):
                kernels[name] = "".join(map(_kind, ast.literal_eval(types)))
                cpp.append(_entry_point(name, ast.literal_eval(types), ast.literal_eval(code)))
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "triton"), [_, code])):
                triton[name] = ast.literal_eval(code)

    call = next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name == "call")
    call.args.args = [argument for argument in call.args.args if argument.arg != "self"]
    call.body = [inner for statement in call.body for inner in _without_device_guard(statement)]
    for statement in call.body:
        _assert_dtype_too(statement, dtypes)
    python = _TUNED_OP.sub(rf"{NAMESPACE}.\1(", ast.unparse(call)) + "\n"
    python = _PYTHON_OP.sub(r"kiln_\1(", python)
    for name in triton:
        python = python.replace(f"{name}.run(", f"{name}(")
    _require_names(python, {*kernels, *triton, *provided_names})
    return WrapperSource(python, "\n".join(cpp), kernels, triton)


def from_graph(graph: Graph, provided_names: Collection[str]) -> str:
    """A `call(inputs)` that runs the graph's ops one by one. Raises as `split_module` does."""
    forward = next(node for node in ast.parse(graph.python_code("self").src).body if isinstance(node, ast.FunctionDef))
    call = ast.parse(f"def call(inputs): [{', '.join(each.arg for each in forward.args.args[1:])}] = inputs").body[0]
    assert isinstance(call, ast.FunctionDef)
    call.body += forward.body
    python = _TUNED_OP.sub(rf"{NAMESPACE}.\1(", ast.unparse(call)) + "\n"
    _require_names(python, provided_names)
    return python


def _require_names(python: str, provided_names: Collection[str]) -> None:
    if unknown := _globals_read(python) - {NAMESPACE, *provided_names, *vars(builtins)}:
        raise NotImplementedError(f"Inductor's wrapper needs {', '.join(sorted(unknown))}, which Kiln does not provide")


def _without_device_guard(statement: ast.stmt) -> list[ast.stmt]:
    """Selecting the device takes as long as several launches. The loader does it, where it is not current already."""
    if isinstance(statement, ast.With) and ast.unparse(statement.items[0]).startswith("torch.cuda._DeviceGuard("):
        return [inner for inner in statement.body if not ast.unparse(inner).startswith("torch.cuda.set_device(")]
    return [statement]


def _assert_dtype_too(statement: ast.stmt, dtypes: Mapping[str, str]) -> None:
    """As a newer torch does. A launch plan learns the layout of an op's result from this assertion."""
    match statement:
        case ast.Expr(ast.Call(ast.Name("assert_size_stride"), [ast.Name(buffer), *_]) as call) if buffer in dtypes:
            call.func = ast.Name("assert_tensor_metadata")
            call.args.insert(3, ast.parse(dtypes[buffer], mode="eval").body)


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
    words = (f"kiln_double(words[{i}])" if _kind(kind) == "f" else f"words[{i}]" for i, kind in enumerate(types))
    arguments = ", ".join(f"({kind}){word}" for kind, word in zip(types, words, strict=True))
    run = f'message_of_failure("{name}", [&] {{ {name}_body({arguments}); }})'
    return f"{body}\nKILN_ENTRY {name}(const int64_t* words) {{ return {run}; }}"


def _kind(c_type: str) -> str:
    """As `library.Entry` spells it."""
    return "p" if "*" in c_type else "f" if c_type.split()[-1] in ("float", "double") else "i"
