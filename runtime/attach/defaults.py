"""The attachments that the switch gives to models without a Kiln node."""

from typing import Any
from weakref import WeakKeyDictionary

from ..engine import engine
from ..options import NodeOptions
from .attachment import Attachment

_attachments: WeakKeyDictionary[Any, Attachment] = WeakKeyDictionary()


def default_attachment(holder: object) -> Attachment | None:
    """None while the switch is off. It lasts as long as `holder`, which must not be among the blocks that it keeps."""
    if not engine().settings.applies_everywhere:
        return None
    return _attachments.get(holder) or _attachments.setdefault(holder, Attachment(NodeOptions()))
