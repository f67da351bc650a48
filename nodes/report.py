"""The node that tells what Kiln did."""

from typing import Any

from comfy_api.latest import io

from ..runtime.shield import Original, fault, shielded
from .compile import CATEGORY


class KilnReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="KilnReport",
            display_name="Kiln Report",
            category=CATEGORY,
            description="Lists the models that ran, with their times and gains, and says why any stayed uncompiled.",
            inputs=[io.AnyType.Input("value", tooltip="Anything that comes after the sampler, such as its latent.")],
            outputs=[io.AnyType.Output("passed", display_name="value"), io.String.Output(display_name="report")],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, value: Any) -> Any:
        text = shielded(cls._report, lambda: f"{fault()}.")
        return io.NodeOutput(value, text, ui={"text": [text]})

    @classmethod
    def _report(cls, _: Original) -> str:
        from ..runtime import host

        if reason := host.not_understood():
            return f"Uncompiled\n{reason}."
        from ..runtime.diagnostics.report import full_report
        from ..runtime.engine import engine

        report = full_report(engine().journal, engine().settings, cls.hidden.unique_id)
        return engine().queue.board.follow(host.address_of(cls.hidden.unique_id), report)
