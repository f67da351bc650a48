"""The ladder of recipes for each kind of target, fastest first."""

from ..interface import Recipe

_PLAIN = Recipe("plain", dynamic=False)

LADDERS = {
    "cpu": (Recipe("kernels", (), share=2), _PLAIN),
    "cuda": (_PLAIN,),
    "hip": (_PLAIN,),
    "vulkan": (_PLAIN,),
}
