"""What the server and the worker must agree on. Everything that passes between them is JSON."""

import hashlib
import json

FORMAT = 1
"""Version of requests, guards and artifact records. It is part of every key, and of every reproducer."""


class Uncompilable(Exception):
    """Kiln cannot reproduce this call, so it runs as ComfyUI would run it. The text is the reason shown to users."""


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
