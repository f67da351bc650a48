"""What users see in ComfyUI. The runtime is imported on first use, so that the pack adds little to the start."""

from comfy_api.latest import ComfyExtension

from .benchmark import KilnBenchmark
from .compile import (
    KilnCompile,
    KilnCompileControlNet,
    KilnCompileModel,
    KilnCompileVAE,
    KilnCompileWanVideo,
    KilnOptions,
)
from .report import KilnReport
from .routes import add_routes


class KilnExtension(ComfyExtension):
    async def get_node_list(self) -> list[type]:
        add_routes()
        compilers = [KilnCompileModel, KilnCompile, KilnCompileVAE, KilnCompileControlNet, KilnCompileWanVideo]
        return [*compilers, KilnOptions, KilnReport, KilnBenchmark]
