"""The node pack that the harness adds to its servers. ComfyUI imports it; the harness does not."""

from .flops import CountFlops, install_flops_route
from .inputs import FreshLatent, ImageAsLatent, SeededConditioning, SeededImage, VAENoise
from .measurements import install_measurements
from .warm_worker import install_warm_worker_route

NODE_CLASS_MAPPINGS = {
    "HarnessConditioning": SeededConditioning,
    "HarnessCountFlops": CountFlops,
    "HarnessFreshLatent": FreshLatent,
    "HarnessImage": SeededImage,
    "HarnessImageAsLatent": ImageAsLatent,
    "HarnessVAENoise": VAENoise,
}

install_flops_route()
install_measurements()
install_warm_worker_route()
