"""The node pack that the harness adds to its servers. ComfyUI imports it; the harness does not."""

from .inputs import FreshLatent, SeededConditioning, SeededImage
from .measurements import install_measurements

NODE_CLASS_MAPPINGS = {
    "HarnessConditioning": SeededConditioning,
    "HarnessFreshLatent": FreshLatent,
    "HarnessImage": SeededImage,
}

install_measurements()
