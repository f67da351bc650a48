"""Which edition of TensorRT suits a device, and what an engine depends on."""

import torch

from ...contract.card import Card, describe_card
from ..interface import UnsupportedError
from . import packages

RTX_ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_120", "sm_121")
"""Those that TensorRT for RTX builds for. The H100, the H200 and the B200 are not among them."""
_OLDEST_CAPABILITY = (7, 5)
_LARGEST_WORKSPACE = 2 * 2**30
_WORKSPACE_SHARE = 8


def is_nvidia(device: torch.device) -> bool:
    # ROCm's devices are called cuda too.
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.is_available()


def architecture(card: Card) -> str:
    return f"sm_{card['major']}{card['minor']}"


def uses_rtx(device: torch.device) -> bool:
    """The edition that is installed or, if none is, the one to install."""
    if packages.installed_compiler() is not None:
        return packages.is_rtx()
    return not is_nvidia(device) or architecture(describe_card(device)) in RTX_ARCHITECTURES


def require_support(device: torch.device, target: str | None) -> None:
    if target is not None:
        _require_target(target)
        return
    if device.type != "cuda":
        raise UnsupportedError(f"TensorRT needs an NVIDIA GPU, and this model runs on {device.type}")
    if not is_nvidia(device):
        raise UnsupportedError("TensorRT needs an NVIDIA GPU, and torch sees none")
    card = describe_card(device)
    if (card["major"], card["minor"]) < _OLDEST_CAPABILITY:
        raise UnsupportedError(
            f"TensorRT needs an NVIDIA GPU from the RTX 20 or GTX 16 series on, not a {card['name']}"
        )
    if packages.is_rtx() and architecture(card) not in RTX_ARCHITECTURES:
        raise UnsupportedError(
            f"TensorRT for RTX does not serve the {card['name']} ({architecture(card)}). "
            f"Uninstall {packages.RTX}, and `kiln doctor` gives the command for plain TensorRT"
        )


def _require_target(target: str) -> None:
    if target not in RTX_ARCHITECTURES:
        raise UnsupportedError(f"TensorRT builds for {', '.join(RTX_ARCHITECTURES)}, and not for {target!r}")
    if packages.installed_compiler() == packages.PLAIN:
        raise UnsupportedError(
            "plain TensorRT times its kernels on the GPU, so only TensorRT for RTX can build for another machine"
        )


def describe_gpu(device: torch.device, target: str | None = None) -> str:
    """Plain TensorRT chooses kernels for one model of card. TensorRT for RTX leaves that to the first load."""
    if target is not None or not is_nvidia(device):
        return target or "none"
    card = describe_card(device)
    if uses_rtx(device):
        return architecture(card)
    return f"{card['name']}, {architecture(card)}, {card['multi_processor_count']} SMs"


def workspace_limit(card: Card) -> int:
    """The most scratch memory that a kernel may ask for. TensorRT's own limit is the whole card."""
    return min(_LARGEST_WORKSPACE, int(card["total_memory"]) // _WORKSPACE_SHARE)
