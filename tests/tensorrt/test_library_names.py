"""Every function and keyword that Kiln uses exists in the real wheels."""

import ast
import re
from pathlib import Path

import pytest

from comfyui_kiln.backends import tensorrt
from comfyui_kiln.backends.tensorrt import keywords
from comfyui_kiln.backends.tensorrt.packages import is_rtx

BACKEND_FOLDER = Path(tensorrt.__file__).parent
CONVERT = "convert_exported_program_to_serialized_trt_engine"


def parse(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def function(tree, name):
    return next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == name)


def calls(tree):
    return [(ast.unparse(node.func), node) for node in ast.walk(tree) if isinstance(node, ast.Call)]


def keywords_passed_to(name):
    found = [call for callee, call in calls(parse(BACKEND_FOLDER / "compiler.py")) if callee == name]
    return {keyword.arg for call in found for keyword in call.keywords if keyword.arg}


@pytest.fixture(scope="module")
def library(compiler_wheel):
    return compiler_wheel / "torch_tensorrt"


@pytest.fixture(scope="module")
def convert(library):
    return function(parse(library / "dynamo" / "_compiler.py"), CONVERT)


def test_only_the_checked_functions_are_used(library):
    callees = {callee for path in BACKEND_FOLDER.glob("*.py") for callee, _ in calls(parse(path))}
    used = {callee for callee in callees if callee.startswith("torch_tensorrt.")}
    assert used == {"torch_tensorrt.Input", f"torch_tensorrt.dynamo.{CONVERT}"}
    for package, name in [(library, "Input"), (library / "dynamo", CONVERT)]:
        assert name in {node.name for node in ast.walk(parse(package / "__init__.py")) if isinstance(node, ast.alias)}


def test_the_calls_keywords_are_named_parameters(convert):
    passed = keywords_passed_to(f"torch_tensorrt.dynamo.{CONVERT}")
    assert passed and passed <= {parameter.arg for parameter in convert.args.kwonlyargs}


def test_each_setting_has_the_right_type_and_is_not_dropped_on_the_way(convert):
    annotations = {parameter.arg: ast.unparse(parameter.annotation) for parameter in convert.args.kwonlyargs}
    forwarded = {
        key.value
        for node in ast.walk(convert)
        if isinstance(node, ast.Dict)
        for key, value in zip(node.keys, node.values, strict=True)
        if isinstance(value, ast.Name) and value.id == key.value
    }
    defaults = {name: type(value) for name, value in keywords.DEFAULTS.items()}
    for name, kind in {**defaults, **keywords.SETTABLE, "timing_cache_path": str}.items():
        assert annotations[name] in (kind.__name__, f"Optional[{kind.__name__}]"), name
        assert name in forwarded


def test_input_reads_each_keyword(library):
    source = ast.unparse(function(parse(library / "_Input.py"), "__init__"))
    passed = keywords_passed_to("torch_tensorrt.Input")
    assert passed and passed <= set(re.findall(r"kwargs\['(\w+)'\]", source))


def test_the_runtimes_names_are_in_tensorrts_bindings(bindings):
    binary = bindings.read_bytes()
    owners = ("trt", "self._runtime.", "self._engine.", "self._context.", "self._config.")
    nodes = (node for node in ast.walk(parse(BACKEND_FOLDER / "engine.py")) if isinstance(node, ast.Attribute))
    names = {node.attr for node in nodes if ast.unparse(node).startswith(owners)}
    assert "execute_async_v3" in names
    assert [name for name in names if name.encode() + b"\0" not in binary] == []


@pytest.mark.skipif(not is_rtx(), reason="needs TensorRT for RTX")
def test_the_names_that_keep_kernels_are_in_the_rtx_edition():
    from comfyui_kiln.backends.tensorrt.library import trt

    strategies = trt.DynamicShapesKernelSpecializationStrategy
    owners = {"config": trt.IRuntimeConfig, "self._cache": trt.IRuntimeCache, f"trt.{strategies.__name__}": strategies}
    nodes = [
        each for each in ast.walk(parse(BACKEND_FOLDER / "compiled_kernels.py")) if isinstance(each, ast.Attribute)
    ]
    for owner, real in owners.items():
        names = {node.attr for node in nodes if ast.unparse(node.value) == owner}
        assert names and names <= set(dir(real))


def test_the_runtime_is_called_as_torch_tensorrt_calls_it(library):
    def arities(path, owners):
        found = [(callee.rpartition("."), call) for callee, call in calls(parse(path))]
        return {(name, len(call.args)) for (owner, _, name), call in found if owner.endswith(owners)}

    ours = arities(BACKEND_FOLDER / "engine.py", ("._runtime", "._engine", "._context"))
    theirs = {
        each for path in library.glob("**/runtime/*.py") for each in arities(path, ("runtime", "engine", "context"))
    }
    # It reserves scratch for the largest shapes, where Kiln asks for that of the present ones.
    assert ours - theirs == {("update_device_memory_size_for_shapes", 0)}
