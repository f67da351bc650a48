"""Drives real ComfyUI servers with seeded models, for the tests, the demo and the benchmark."""

from .graphs import MAIN, PLAIN, Graph, ModelNode, add_node, checkpoint_workflow, lora, workflow
from .hardware import cpu_has_bf16, give_every_server_a_card, hardware_name, has_gpu
from .results import RenderError, Result, compiled_share, job_failures, relative_error
from .seeded import MODELS, MODELS_FOLDER, SeededFile, model_file
from .server import ComfyServer, ServerError

__all__ = [
    "MAIN",
    "MODELS",
    "MODELS_FOLDER",
    "PLAIN",
    "ComfyServer",
    "Graph",
    "ModelNode",
    "RenderError",
    "Result",
    "SeededFile",
    "ServerError",
    "add_node",
    "checkpoint_workflow",
    "compiled_share",
    "cpu_has_bf16",
    "give_every_server_a_card",
    "hardware_name",
    "has_gpu",
    "job_failures",
    "lora",
    "model_file",
    "relative_error",
    "workflow",
]
