"""Sets up the mock's side of a library once that is imported, so that a process without torch starts quickly."""

import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys

# The module of this package whose `install` is given each imported module.
_HOOKS = {
    "torch": "torch_hook",
    "triton.compiler.compiler": "triton_cubins",
    "comfy_kitchen.backends.cuda": "kitchen",
}


class _Finder:
    def find_spec(self, name, path, target=None):
        if name not in _HOOKS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            importlib.import_module(f"{__package__}.{_HOOKS[name]}").install(module)

        spec.loader.exec_module = execute_and_install
        return spec


def install_hooks():
    sys.meta_path.insert(0, _Finder())
    _hide_iree()


def run_hidden_sitecustomize():
    """Runs the one that Python would have found without the mock's, such as a test's."""
    own_folder = os.path.dirname(os.path.dirname(__file__))
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != own_folder])
    if spec:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _hide_iree():
    """The mock cannot run IREE's kernels, and a default install has no IREE."""
    find = importlib.metadata.distributions

    def distributions(**query):
        return iter(()) if (query.get("name") or "").startswith("iree") else find(**query)

    importlib.metadata.distributions = distributions
