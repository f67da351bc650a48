"""Whole samples of a trained model in each precision, against fp32. Add -s to see the figures."""

import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from comfyui_kiln.backends.ops.int8 import with_int8_copies
from comfyui_kiln.worker.precision import lower_precision
from inductor.programs import BACKEND, CPU, build, export
from precision import ddpm

pytestmark = pytest.mark.slow

IMAGES, STEPS, BLOCKS = 8, 20, 34


def run_eager(block, activations, weights):
    return block(*activations, *weights)


class Compiled:
    """Sends each kind of block through the precision pass and Inductor, as the worker does, and runs the artifact."""

    def __init__(self, precision, folder):
        self._precision, self._folder, self._programs = precision, folder, {}
        self.calls = 0

    def __call__(self, block, activations, weights):
        inputs = [tensor.contiguous() for tensor in (*activations, *weights)]
        kind = (block, *(weight.shape for weight in weights))
        if kind not in self._programs:
            self._programs[kind] = self._build(block, inputs)
        program, copies = self._programs[kind]
        (result,) = program(with_int8_copies(inputs, copies))
        self.calls += 1
        return result

    def _build(self, block, inputs):
        program = export(lambda *tensors: [block(*tensors).contiguous()], inputs, [(2, 3), *[()] * len(inputs[1:])])
        copies = lower_precision(program, self._precision)
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        return BACKEND.load(folder, build(program, with_int8_copies(inputs, copies), "wrapper", folder), CPU), copies


@pytest.fixture(scope="module")
def weights():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return load_file(hub.hf_hub_download(ddpm.REPOSITORY, ddpm.WEIGHTS_FILE))
    except OSError as error:
        pytest.skip(f"{ddpm.REPOSITORY} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def noise():
    return torch.randn(IMAGES, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def reference(weights, noise):
    return ddpm.sample(ddpm.UNet(weights, run_eager), noise, STEPS)


def test_the_adapter_is_the_trained_denoiser(weights, reference):
    added, signal = torch.randn_like(reference), ddpm.SIGNAL[300]
    found = ddpm.UNet(weights, run_eager)(signal.sqrt() * reference + (1 - signal).sqrt() * added, 300)
    assert reference.std() > 0.2
    assert functional.mse_loss(found, added) < 0.03


@pytest.mark.parametrize(
    ("precision", "least_db", "most_db"),
    [("model", 100, torch.inf), ("fp16", 70, 100), ("bf16", 45, 80), ("int8", 45, 90)],
)
def test_samples_stay_close_to_fp32(weights, noise, reference, precision, least_db, most_db, tmp_path, comfyui):
    """The upper bound shows that the precision was really lowered."""
    compiled = Compiled(precision, tmp_path)
    samples = ddpm.sample(ddpm.UNet(weights, compiled), noise, STEPS)
    psnr = 10 * torch.log10(2**2 / (samples - reference).square().mean((1, 2, 3)))
    print(f"\n{precision}: mean PSNR {psnr.mean():.1f} dB, worst {psnr.min():.1f} dB")
    assert compiled.calls == STEPS * BLOCKS
    assert psnr.min() > least_db
    assert psnr.mean() < most_db
