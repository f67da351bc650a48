"""The node that answers "is it worth it on my machine?"."""

from typing import Any

from comfy_api.latest import io

from .compile import CATEGORY, OPTIONS


class KilnBenchmark(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="KilnBenchmark",
            display_name="Kiln Benchmark",
            category=CATEGORY,
            description="Builds your model with every installed backend, and times each beside eager.",
            inputs=[
                io.Model.Input("model", tooltip="With or without a Kiln node before it."),
                io.Conditioning.Input("positive", tooltip="A prompt of the length that you use."),
                io.Latent.Input("latent", tooltip="Of the size and batch that you use."),
                io.Int.Input(
                    "steps", default=20, min=1, max=10000, optional=True, tooltip="Of one picture, for the break-even."
                ),
                io.Float.Input(
                    "cfg",
                    default=1.0,
                    min=0.0,
                    max=100.0,
                    optional=True,
                    tooltip="Any value but 1 doubles a step's work.",
                ),
                OPTIONS.Input("options", optional=True, tooltip="Limits, precision and shapes for the builds."),
                io.Boolean.Input(
                    "every_precision",
                    default=False,
                    optional=True,
                    tooltip="Also times the first backend that works in each other precision, with its error.",
                ),
            ],
            outputs=[io.String.Output(display_name="table"), io.Image.Output(display_name="chart")],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        positive: Any,
        latent: Any,
        steps: int = 20,
        cfg: float = 1.0,
        options: Any = None,
        every_precision: bool = False,
    ) -> Any:
        import numpy
        import torch

        from ..runtime import host
        from ..runtime.diagnostics.benchmark import as_table, compare_backends
        from ..runtime.diagnostics.chart import bar_chart

        contenders = compare_backends(
            model, positive, latent["samples"], cfg, options, cls.hidden.unique_id, every_precision
        )
        table = as_table(contenders, steps)
        chart = bar_chart({"Seconds per step": {row.name: row.seconds for row in contenders if not row.absent}})
        host.show_on_node(host.address_of(cls.hidden.unique_id), table)
        return io.NodeOutput(table, torch.from_numpy(numpy.array(chart))[None] / 255, ui={"text": [table]})
