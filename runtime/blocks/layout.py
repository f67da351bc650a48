"""The size and type of a tensor."""

from operator import attrgetter

import torch

Layout = tuple[torch.Size, torch.dtype]

layout_of = attrgetter("shape", "dtype")
