"""The node pack that the harness adds to its servers. ComfyUI imports it; the harness does not."""

from .built_share import install_built_share_route
from .encoders import EncoderLora
from .flops import CountFlops, install_flops_route
from .gguf_layers import GgufLoader
from .inputs import FlatLatent, FreshLatent, LatentStreams, SeededConditioning, SeededImage, VAENoise
from .measurements import install_measurements
from .networks import AsLatent, Fresh, Noise, SeededNetwork
from .stated_models import install_stated_models
from .warm_worker import install_warm_worker_route

NODE_CLASS_MAPPINGS = {
    "HarnessAsLatent": AsLatent,
    "HarnessEncoderLora": EncoderLora,
    "HarnessFresh": Fresh,
    "HarnessNetwork": SeededNetwork,
    "HarnessNoise": Noise,
    "HarnessConditioning": SeededConditioning,
    "HarnessCountFlops": CountFlops,
    "HarnessFlatLatent": FlatLatent,
    "HarnessFreshLatent": FreshLatent,
    "HarnessGgufLoader": GgufLoader,
    "HarnessImage": SeededImage,
    "HarnessLatentStreams": LatentStreams,
    "HarnessVAENoise": VAENoise,
}

install_built_share_route()
install_flops_route()
install_measurements()
install_stated_models()
install_warm_worker_route()
