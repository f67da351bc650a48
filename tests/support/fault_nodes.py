"""A node pack that makes one of Kiln's own functions raise, once, between two nodes of a prompt."""

import logging
import os
import sys
from collections import Counter

from aiohttp import web
from server import PromptServer

KILN = f"{os.sep}comfyui-kiln{os.sep}"
_seen = {"calls": Counter(), "has_raised": False, "warnings": []}


class InjectedError(Exception):
    pass


class _Warnings(logging.Handler):
    def emit(self, record):
        _seen["warnings"].append(record.getMessage())


logging.getLogger("kiln").addHandler(_Warnings(logging.WARNING))


def _tracer(target, number):
    def on_call(frame, event, _):
        code = frame.f_code
        # A generator that goes on is not called anew, and a comprehension is part of its function.
        is_function = code.co_name == "<lambda>" or not code.co_name.startswith("<")
        if KILN in code.co_filename and is_function and frame.f_lineno == code.co_firstlineno:
            name = f"{code.co_filename.partition(KILN)[2]}:{code.co_name}:{code.co_firstlineno}".replace(os.sep, "/")
            _seen["calls"][name] += 1
            if (name, _seen["calls"][name]) == (target, number):
                _seen["has_raised"] = True
                raise InjectedError(name)

    return on_call


class Any(str):
    def __ne__(self, other):
        return False


class Begin:
    """`target` raises at its call of this `number`."""

    CATEGORY, FUNCTION, RETURN_TYPES = "test", "begin", (Any("*"),)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": (Any("*"),), "target": ("STRING",), "number": ("INT",)}}

    def begin(self, model, target, number):
        _seen.update(calls=Counter(), has_raised=False, warnings=[])
        sys.settrace(_tracer(target, number))
        return (model,)


class End:
    CATEGORY, FUNCTION, RETURN_TYPES, OUTPUT_NODE = "test", "end", (), True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": (Any("*"),)}}

    def end(self, value):
        sys.settrace(None)
        return ()


@PromptServer.instance.routes.get("/test/faults")
async def _faults(_):
    return web.json_response(_seen)


NODE_CLASS_MAPPINGS = {"TestBeginFaults": Begin, "TestEndFaults": End}
