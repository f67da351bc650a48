"""The text of Copy diagnostics: all that someone needs to tell why Kiln is not faster on this machine."""

from collections import Counter

import comfy.model_management

from .. import host
from ..builds.reproducer import versions
from ..engine import Engine
from ..privacy import scrubbed
from .doctor import describe_device, to_install
from .report import last_report, settings_text


def summary(engine: Engine) -> str:
    """It names no model file, no prompt, no user and none of their folders."""
    device, settings, jobs = comfy.model_management.get_torch_device(), engine.settings, engine.jobs.all()
    balance, states = engine.balance.seconds(), Counter(job.state for job in jobs)
    facts = [
        ", ".join(f"{name} {version}" for name, version in {**versions(), "comfyui": host.version()}.items()),
        f"On {describe_device(device)}, with {getattr(host.attention_function(), '__name__', 'unknown attention')}",
        f"Saved {balance['saved_s']:.0f} s, spent {balance['spent_s']:.0f} s",
        f"Jobs: {', '.join(f'{count} {state}' for state, count in states.items()) or 'none'}",
        *dict.fromkeys(f"Waiting: {job.waiting}" for job in jobs if job.waiting),
        *(f"Missing: {lack.what}" for lack in to_install(settings, device)),
        *(f"Replaced: {name}" for name in host.surroundings()),
        *dict.fromkeys(job.failure.explain() for job in jobs if job.failure),
    ]
    sections = ["\n".join(facts), last_report(list(engine.journal.runs)), *settings_text(settings)]
    places = {"comfyui": host.comfyui_folder(), "cache": engine.cache.own.root, "temp": engine.temp}
    return scrubbed("\n\n".join(filter(None, sections)), places)
