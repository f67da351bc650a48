"""The compile nodes and their options. Saved workflows depend on ids, input names and widget order."""

import dataclasses
import logging
from typing import Any

from comfy_api.latest import io

from .. import backends
from ..runtime import options as widget_values
from ..runtime.failure import KilnError
from ..runtime.options import NodeOptions, Options
from ..runtime.shield import Original, shielded

CATEGORY = "Kiln"
OPTIONS = io.Custom("KILN_OPTIONS")
_HAS_ALIASES = any(field.name == "search_aliases" for field in dataclasses.fields(io.Schema))


class _CompileNode(io.ComfyNode):
    TITLE: str
    KIND: Any
    INPUT: str
    SUBJECT = ""
    TOOLTIP: str | None = None
    ALIASES: tuple[str, ...] = ()

    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id=f"KilnCompile{cls.TITLE}",
            display_name=f"Kiln Compile {cls.TITLE}".strip(),
            category=CATEGORY,
            description=f"Makes the {cls.SUBJECT or cls.TITLE} faster with code that a supervised process compiles.",
            inputs=[
                cls.KIND.Input(cls.INPUT, tooltip=cls.TOOLTIP),
                io.Combo.Input(
                    "backend",
                    options=[widget_values.AUTO, *backends.NAMES],
                    tooltip="auto compiles for as long as real steps on this machine are faster with it.",
                ),
                io.Combo.Input(
                    "mode",
                    options=list(widget_values.MODES),
                    tooltip="background renders uncompiled until it is built. wait pauses. off opts out.",
                ),
                io.Combo.Input(
                    "on_failure",
                    options=list(widget_values.ON_FAILURE),
                    tooltip="fallback renders uncompiled and warns. error ends the prompt with the reason.",
                ),
                OPTIONS.Input("options", optional=True, tooltip="Limits and shapes, from a Kiln Options node."),
            ],
            outputs=[cls.KIND.Output()],
            hidden=[io.Hidden.unique_id],
            # Otherwise ComfyUI's cache would hand this node the model of an equal one, which carries that node's id.
            not_idempotent=True,
            **({"search_aliases": list(cls.ALIASES)} if _HAS_ALIASES else {}),
        )

    @classmethod
    def execute(cls, **inputs: Any) -> Any:
        return io.NodeOutput(shielded(cls._attach, lambda source, _: source, inputs.pop(cls.INPUT), inputs))

    @classmethod
    def _attach(cls, original: Original, source: Any, widgets: dict[str, Any]) -> Any:
        chosen = NodeOptions(**widgets, node_id=cls.hidden.unique_id)
        original.is_strict = chosen.is_strict
        from ..runtime import host

        # Asked before the rest of the runtime is imported, which could not be relied on then.
        if (reason := host.not_understood()) is None:
            return cls.wrap(source, chosen)
        if chosen.is_strict:
            raise KilnError(f"Kiln: {reason}.")
        logging.getLogger("kiln").warning("Kiln: the %s runs uncompiled: %s.", cls.TITLE or "model", reason)
        host.show_on_node(host.address_of(cls.hidden.unique_id), f"Uncompiled\n{reason}")
        return source

    @staticmethod
    def wrap(source: Any, chosen: NodeOptions) -> Any:
        from ..runtime.attach.wires import attach

        return attach(source, chosen)


class KilnCompile(_CompileNode):
    TITLE, KIND, INPUT = "", io.AnyType, "model"
    SUBJECT = "model on any wire"
    TOOLTIP = "An upscaler, an interpolator, a text or vision encoder, a model patch, a ControlNet, a VAE or a model."
    ALIASES = ("faster upscale", "compile upscaler", "compile clip", "compile interpolation")


class KilnCompileModel(_CompileNode):
    TITLE, KIND, INPUT = "Model", io.Model, "model"
    ALIASES = ("kiln", "faster", "speed up", "torch compile", "tensorrt", "inductor", "iree")

    @staticmethod
    def wrap(source: Any, chosen: NodeOptions) -> Any:
        from ..runtime.attach.model import wrap_model

        return wrap_model(source, chosen)


class KilnCompileVAE(_CompileNode):
    TITLE, KIND, INPUT = "VAE", io.Vae, "vae"


class KilnCompileControlNet(_CompileNode):
    TITLE, KIND, INPUT = "ControlNet", io.ControlNet, "control_net"


class KilnCompileWanVideo(_CompileNode):
    TITLE, KIND, INPUT = "WanVideo", io.Custom("WANVIDEOMODEL"), "model"
    SUBJECT = "model of WanVideoWrapper"

    @staticmethod
    def wrap(source: Any, chosen: NodeOptions) -> Any:
        from ..runtime.attach.wan_wrapper import wrap_wan_model

        return wrap_wan_model(source, chosen)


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
                    default=widget_values.DEFAULT_TIMEOUT_S,
                    min=1,
                    max=86400,
                    optional=True,
                    tooltip="Seconds for one block's build, over all its attempts.",
                ),
                io.Float.Input(
                    "memory_gb",
                    default=0.0,
                    min=0.0,
                    max=4096.0,
                    step=0.1,
                    optional=True,
                    tooltip="The most RAM that a build may use, from 0.1. 0 takes it from what is free.",
                ),
                io.Combo.Input(
                    "precision",
                    options=list(widget_values.PRECISIONS),
                    optional=True,
                    tooltip="model computes as ComfyUI would. The others trade accuracy for speed in the matrix work.",
                ),
                io.Combo.Input(
                    "shapes",
                    options=list(widget_values.SHAPES),
                    optional=True,
                    tooltip="auto builds for all sizes: at once with the backend auto, and otherwise from the second.",
                ),
                io.Combo.Input(
                    "effort",
                    options=list(widget_values.EFFORTS),
                    optional=True,
                    tooltip="On a GPU, high tunes kernels. Those builds take longer, and need the card.",
                ),
                io.Combo.Input(
                    "attention",
                    options=list(widget_values.ATTENTIONS),
                    optional=True,
                    tooltip="int8 runs attention in 8 bits, by comfy-kitchen or SageAttention. The picture changes.",
                ),
            ],
            outputs=[OPTIONS.Output(display_name="options")],
        )

    @classmethod
    def execute(cls, **widgets: Any) -> Any:
        return io.NodeOutput(Options(**widgets))
