"""A file with a block, which reads the server when it is imported."""

from server import PromptServer

from .blocks import Motion

ROUTES = PromptServer.instance.routes


class BesideRoutes(Motion):
    pass
