"""The compile nodes and their options. Saved workflows depend on ids, input names and widget order."""

from typing import Any

from comfy_api.latest import io

from .. import backends
from ..runtime import choices
from ..runtime.choices import Choices, Options

CATEGORY = "Kiln"
OPTIONS = io.Custom("KILN_OPTIONS")


def _compile_schema(node_id: str, title: str, kind: Any, name: str) -> Any:
    return io.Schema(
        node_id=node_id,
        display_name=f"Kiln Compile {title}",
        category=CATEGORY,
        description=f"Makes the {title} faster with compiled code. Compilers run in a supervised child process.",
        inputs=[
            kind.Input(name),
            io.Combo.Input(
                "backend",
                options=[choices.AUTO, *backends.NAMES],
                tooltip="auto keeps, for each block, whatever it measured fastest on this machine, eager included.",
            ),
            io.Combo.Input(
                "mode",
                options=list(choices.MODES),
                tooltip="background renders uncompiled until a build is ready. wait pauses for the build.",
            ),
            io.Combo.Input(
                "on_failure",
                options=list(choices.ON_FAILURE),
                tooltip="fallback renders uncompiled and warns. error ends the prompt with the reason.",
            ),
            OPTIONS.Input("options", optional=True, tooltip="Limits and shapes, from a Kiln Options node."),
        ],
        outputs=[kind.Output()],
        hidden=[io.Hidden.unique_id],
    )


class KilnCompileModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return _compile_schema("KilnCompileModel", "Model", io.Model, "model")

    @classmethod
    def execute(cls, model: Any, **widgets: Any) -> Any:
        from ..runtime.wrap_model import wrap_model

        return io.NodeOutput(wrap_model(model, Choices(**widgets, node_id=cls.hidden.unique_id)))


class KilnCompileVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return _compile_schema("KilnCompileVAE", "VAE", io.Vae, "vae")

    @classmethod
    def execute(cls, vae: Any, **widgets: Any) -> Any:
        from ..runtime.wrap_vae import wrap_vae

        return io.NodeOutput(wrap_vae(vae, Choices(**widgets, node_id=cls.hidden.unique_id)))


class KilnCompileControlNet(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return _compile_schema("KilnCompileControlNet", "ControlNet", io.ControlNet, "control_net")

    @classmethod
    def execute(cls, control_net: Any, **widgets: Any) -> Any:
        from ..runtime.wrap_controlnet import wrap_controlnet

        return io.NodeOutput(wrap_controlnet(control_net, Choices(**widgets, node_id=cls.hidden.unique_id)))


class KilnOptions(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="KilnOptions",
            display_name="Kiln Options",
            category=CATEGORY,
            description="Limits and shapes for Kiln's builds. The machine's owner can set lower limits.",
            inputs=[
                io.Int.Input(
                    "timeout_s",
                    default=choices.DEFAULT_TIMEOUT_S,
                    min=1,
                    max=86400,
                    tooltip="Seconds for one block's build, over all its attempts.",
                ),
                io.Float.Input(
                    "memory_gb",
                    default=0.0,
                    min=0.0,
                    max=4096.0,
                    step=0.1,
                    tooltip="The most RAM that a build may use, from 0.1. 0 takes it from what is free.",
                ),
                io.Combo.Input(
                    "precision",
                    options=list(choices.PRECISIONS),
                    tooltip="model computes as ComfyUI would. The others trade accuracy for speed in the matrix work.",
                ),
                io.Combo.Input(
                    "shapes",
                    options=list(choices.SHAPES),
                    tooltip="auto builds for one size first, and for all sizes once it has seen a second.",
                ),
                io.Combo.Input(
                    "effort",
                    options=list(choices.EFFORTS),
                    optional=True,
                    tooltip="On a GPU, high tunes kernels and uses CUDA graphs, for longer builds and some more VRAM.",
                ),
            ],
            outputs=[OPTIONS.Output(display_name="options")],
        )

    @classmethod
    def execute(cls, **widgets: Any) -> Any:
        return io.NodeOutput(Options(**widgets))
