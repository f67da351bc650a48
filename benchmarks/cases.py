"""What is measured, and who takes part. It needs only the standard library, since it is read before the set-up."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Contender:
    name: str
    kiln: dict[str, str] | None = None
    """The compile node's widgets."""
    options: dict[str, str] | None = None
    node: tuple[str, dict[str, Any]] | None = None
    """A peer's node."""
    cpu_only: bool = False
    gpu_only: bool = False
    keeps_drafts: bool = False
    """Whether the builds that would replace its drafts are held back."""
    loads_floats: bool = False
    """Whether it takes the bf16 file in place of a case's quantised one."""
    env: dict[str, str] | None = None


def _kiln(name: str, backend: str, gpu_only: bool = False, **options: str) -> Contender:
    return Contender(name, {"backend": backend, "mode": "wait"}, options or None, gpu_only=gpu_only)


EAGER, INDUCTOR, DEFAULTS, CORE, FLOATS = "eager", "inductor", "defaults", "core", "floats"
TENSORRT = "tensorrt"
DISPATCH = "dispatch"
"""A case of its own kind: Kiln's time in a region call."""
EVENING = "evening"
"""Another: thirty mixed prompts from an empty cache."""
DispatchTimes = dict[str, dict[str, float]]
"""Microseconds by block, and by what ran between the calls."""
_DEFAULT_WIDGETS = {"backend": "auto", "mode": "background"}
_NO_PLANS, _NO_GRAPHS = {"KILN_FLAGS": '{"inductor": ["launch_plan=false"]}'}, {"KILN_GRAPHS": "false"}
_CURES = (
    Contender("no-cure", _DEFAULT_WIDGETS, env=_NO_PLANS | _NO_GRAPHS),
    Contender("launch-plans", _DEFAULT_WIDGETS, env=_NO_GRAPHS),
    Contender("no-cure-but-a-wrapper", _DEFAULT_WIDGETS, node=("BenchmarkWrapper", {}), env=_NO_PLANS | _NO_GRAPHS),
    Contender("block-graphs", _DEFAULT_WIDGETS, node=("BenchmarkWrapper", {}), env=_NO_PLANS),
    Contender("whole-steps", _DEFAULT_WIDGETS, env=_NO_PLANS),
)
"""Each cure for host time, without the others."""
CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(EAGER),
        _kiln(INDUCTOR, "inductor"),
        Contender(DEFAULTS, _DEFAULT_WIDGETS),
        *_CURES,
        Contender(CORE, node=("TorchCompileModel", {"backend": "inductor"})),
        Contender("openvino", node=("BenchmarkOpenVINO", {}), cpu_only=True),
        _kiln("iree", "iree"),
        _kiln(TENSORRT, "tensorrt", gpu_only=True),
        _kiln("auto", "auto"),
        _kiln("dynamic", "inductor", shapes="dynamic"),
        _kiln("high", "inductor", gpu_only=True, effort="high"),
        _kiln("int8", "inductor", precision="int8"),
        replace(_kiln("draft", "inductor"), keeps_drafts=True, cpu_only=True),
        replace(_kiln(FLOATS, "inductor"), loads_floats=True),
    )
}
LABELS = {
    "eager": "eager",
    "inductor": "Kiln inductor",
    "defaults": "Kiln defaults",
    "iree": "Kiln iree",
    "tensorrt": "Kiln tensorrt",
    "auto": "Kiln auto",
    "dynamic": "Kiln inductor, dynamic",
    "high": "Kiln inductor, high effort",
    "draft": "Kiln inductor, drafts only",
    "int8": "Kiln inductor, int8",
    "floats": "Kiln inductor, on the bf16 file",
    **{each.name: f"Kiln, {each.name.replace('-', ' ')}" for each in _CURES},
    "core": "TorchCompileModel",
    "openvino": "OpenVINO",
}
_PACKINGS = ("scaledfp8", "int8", "convrot", "q4k")
_PEERS = (DEFAULTS, CORE, "openvino", "iree", "tensorrt", "high")


@dataclass(frozen=True)
class Published:
    """A model at the depth of its published checkpoint, from a file that holds only the first blocks of each stack."""

    title: str
    architecture: str
    """Its name in `checkpoints.ARCHITECTURES`."""
    weights_gb: float
    working_gb: float
    """An estimate of the VRAM that a step needs beside the weights."""


@dataclass(frozen=True)
class Case:
    model: str
    test_model: str
    """The small model of the same family, for trying the benchmark itself."""
    precision: str | None
    """Its servers get ComfyUI's fastest flags for this precision. With None they get no flags."""
    visitors: tuple[str, ...] = _PEERS
    """Who takes part beside eager and `kiln`."""
    kiln: str = INDUCTOR
    size: int = 0
    steps: int = 0
    """A size and a number of steps of its own, in place of the command's."""
    tokens: int | None = None
    frames: int | None = None
    published: Published | None = None
    """It takes the place of `model`, which then gives only the dtype and the sampler's settings."""
    lowered_to: str | None = None
    """Kiln's `precision`. Eager keeps the model's own."""
    times_starts: bool = False
    """Whether to time the first picture after a restart and at a new size too."""
    is_vae: bool = False
    is_network: bool = False
    """Whether `model` names one of the harness's upscalers, interpolators or encoders."""
    has_controlnet: bool = False
    weight_dtype: str = "default"
    """The loader's widget. Any other is for a GPU."""
    packing: str | None = None
    """Of the quantised file that it loads."""
    file_dtype: str | None = None
    has_convolutions: bool = False
    has_one_thread: bool = False
    is_mocked: bool = False
    """It runs on the mock card with kernels that do nothing, so all of its time is the host's."""
    is_optional: bool = False
    """It needs a newer ComfyUI than the pinned one."""

    @property
    def runs_only_when_named(self) -> bool:
        return self.is_mocked or self.is_optional or self.published is not None

    @property
    def has_sampler(self) -> bool:
        return not (self.is_vae or self.is_network)

    @property
    def published_model(self) -> Published:
        if self.published is None:
            raise ValueError(f"{self.model} is one of the seeded models.")
        return self.published

    def with_test_model(self) -> "Case":
        if self.published is None:
            return replace(self, model=self.test_model)
        if self.is_network:
            return replace(self, model=self.test_model, size=64)
        tiny = Published(f"Tiny {self.published.title}", f"tiny-{self.published.architecture}", 0.0, 0.15)
        return replace(self, published=tiny, size=64, steps=4, tokens=16, frames=self.frames and 5)

    def suits_cpu(self, *, has_bf16: bool) -> bool:
        # With emulated bf16 convolutions, one eager step of the SDXL slice takes over ten minutes.
        is_emulated = self.precision == "bf16" and not has_bf16
        return self.weight_dtype == "default" and not (is_emulated and self.has_convolutions)

    def flags(self, *, keeps_on_card: bool) -> list[str]:
        if self.precision is None:
            return []
        if self.packing and keeps_on_card:
            # A card multiplies these files in the precision that ComfyUI chooses.
            return ["--use-pytorch-cross-attention", "--highvram"]
        part = "vae" if self.is_vae else "text-enc" if self.is_network else "unet"
        precision = f"--{self.precision}-{part}"
        return ["--use-pytorch-cross-attention", precision, *["--highvram"] * keeps_on_card]

    def model_nodes(self, *, on_gpu: bool) -> list[tuple[str, dict[str, Any]]]:
        # On a CPU the flag alone stores bf16 weights and still computes in fp32.
        return [("ModelComputeDtype", {"dtype": "bf16"})] if self.precision == "bf16" and not on_gpu else []


def _mocked(model: str, file_dtype: str) -> Case:
    return Case(model, model, None, (CORE,), DEFAULTS, size=128, steps=20, file_dtype=file_dtype, is_mocked=True)


def _published(model: str, published: Published, size: int, steps: int, tokens: int = 77) -> Case:
    return Case(model, model, None, (INDUCTOR, CORE), DEFAULTS, size, steps, tokens, published=published)


def _wan(title: str, weights_gb: float, working_gb: float = 1.2) -> Case:
    return replace(_published("wan", Published(title, "wan", weights_gb, working_gb), 480, 7, tokens=512), frames=33)


def _network(model: str, test_model: str, size: int, **more: Any) -> Case:
    return Case(model, test_model, "fp32", (DEFAULTS, CORE, "openvino"), size=size, steps=1, is_network=True, **more)


def _published_network(title: str, case: Case, size: int, working_gb: float, weights_gb: float = 0.1) -> Case:
    published = Published(title, case.model, weights_gb, working_gb)
    return replace(case, precision=None, visitors=(INDUCTOR, CORE), kiln=DEFAULTS, size=size, published=published)


def _vae(model: str, **more: Any) -> Case:
    visitors = (CORE, "openvino", "iree", "tensorrt")
    return Case(model, model, "fp32", visitors, steps=1, is_vae=True, has_convolutions=True, **more)


_NETWORKS = {
    "esrgan": _network("esrgan-full", "esrgan", 128),
    "swinir": _network("swinir-full", "swinir", 128),
    "rife": _network("rife", "rife", 512, frames=5, is_optional=True),
    "latent-upscaler": _network("ltx-upscaler", "ltx-upscaler", 768, frames=8, is_optional=True),
    "t5": _network("t5-large", "t5", 1),
    "clip-vision": _network("clip-vision-large", "clip-vision", 224),
}


def _without_core(case: Case, **changes: Any) -> Case:
    return replace(case, visitors=(INDUCTOR,), **changes)


# What the check of a card times, most valuable first.
PUBLISHED = {
    "flux": _published("flux", Published("Flux dev", "flux", 22.2, 2.0), 1024, 7, tokens=256),
    "sd15": _published("sd15", Published("SD 1.5", "sd15", 1.6, 0.7), 512, 20),
    "sdxl": _published("sdxl", Published("SDXL", "sdxl", 4.8, 1.5), 1024, 8),
    "wan": _wan("Wan 1.3B", 2.6),
    "vae": _without_core(_published("sd15", Published("VAE decode", "vae", 0.2, 5.0), 1024, 1), is_vae=True),
    "esrgan": _published_network("ESRGAN ×4", _NETWORKS["esrgan"], 512, 3.0),
    "esrgan-fp16": _without_core(
        _published_network("ESRGAN ×4 with precision=fp16", _NETWORKS["esrgan"], 512, 3.0), lowered_to="fp16"
    ),
    # On the small Wan, so that they fit every card and the time that is left.
    "int8": _without_core(_wan("Wan 1.3B with precision=int8", 2.6, 2.5), lowered_to="int8"),
    "convrot": _without_core(_wan("Wan 1.3B from an int8 file", 1.4), packing="convrot"),
    "fp8": _without_core(_wan("Wan 1.3B from a scaled fp8 file", 1.4), packing="scaledfp8"),
    "gguf": _without_core(_wan("Wan 1.3B from Q4_K", 0.9), packing="q4k"),
    "swinir": _without_core(_published_network("SwinIR ×4", _NETWORKS["swinir"], 512, 5.0)),
    "rife": _without_core(_published_network("RIFE", _NETWORKS["rife"], 1024, 2.0)),
    "t5": _without_core(_published_network("T5 large", _NETWORKS["t5"], 1, 0.7, weights_gb=1.3)),
    TENSORRT: replace(
        _published("sd15", Published("SD 1.5 with TensorRT", "sd15", 1.6, 0.7), 512, 20), kiln=TENSORRT, visitors=()
    ),
}
CASES = {
    "sd15-fp32": Case(
        "sd15-full", "sd15", "fp32", (*_PEERS, "dynamic", "auto", "draft"), times_starts=True, has_convolutions=True
    ),
    "sd15-bf16": Case("sd15-full", "sd15", "bf16", (*_PEERS, "dynamic"), times_starts=True, has_convolutions=True),
    "flux-fp32": Case("flux-slice", "flux", "fp32", (*_PEERS, "auto", "int8", "draft")),
    "flux-bf16": Case("flux-slice", "flux", "bf16", (*_PEERS, "dynamic", "int8")),
    "flux-fp8": Case("flux-slice", "flux", "bf16", (CORE,), weight_dtype="fp8_e4m3fn_fast"),
    **{f"flux-{name}": Case("flux-slice", "flux", "fp32", (FLOATS,), packing=name) for name in _PACKINGS},
    "sdxl-fp32": Case("sdxl-slice", "sdxl", "fp32", has_convolutions=True),
    "sdxl-bf16": Case("sdxl-slice", "sdxl", "bf16", has_convolutions=True),
    "wan-bf16": Case("wan-slice", "wan", "bf16"),
    "host": Case(
        "wan-narrow", "wan-narrow", "fp32", (CORE, "no-cure", "launch-plans"), size=32, steps=50, has_one_thread=True
    ),
    "mock-unet": _mocked("sd15", "fp16"),
    "mock-wan": _mocked("wan-narrow", "fp16"),
    "mock-cures": replace(_mocked("wan-narrow", "fp16"), visitors=tuple(each.name for each in _CURES)),
    "mock-wan-bf16": _mocked("wan-narrow", "bf16"),
    "vae-fp32": _vae("sd15"),
    "wan-vae": _vae("wan", size=128, frames=33),
    "controlnet": Case("sd15", "sd15", "fp32", (CORE,), has_controlnet=True, has_convolutions=True),
    **_NETWORKS,
    **{f"published-{name}": case for name, case in PUBLISHED.items()},
}
