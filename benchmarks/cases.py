"""The benchmark's cases. Both servers of a case get ComfyUI's fastest settings for its precision."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    model: str
    # The small model of the same family, for trying the benchmark itself.
    test_model: str
    precision: str

    @property
    def flags(self) -> list[str]:
        return ["--use-pytorch-cross-attention", f"--{self.precision}-unet"]

    @property
    def model_nodes(self) -> list[tuple[str, dict[str, Any]]]:
        # On a CPU the flag alone stores bf16 weights and still computes in fp32.
        return [] if self.precision == "fp32" else [("ModelComputeDtype", {"dtype": self.precision})]


CASES = {
    "sd15-fp32": Case("sd15-full", "sd15", "fp32"),
    "sd15-bf16": Case("sd15-full", "sd15", "bf16"),
    "flux-fp32": Case("flux-slice", "flux", "fp32"),
    "flux-bf16": Case("flux-slice", "flux", "bf16"),
}
DEFAULT_CASES = ["sd15-fp32", "sd15-bf16", "flux-fp32"]
