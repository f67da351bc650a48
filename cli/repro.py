"""`kiln repro FOLDER`"""

import argparse
from dataclasses import replace

from .context import FAILED, SUCCESS, Context
from .replay import Replay, add_replay_arguments

_LOG_LINES = 30
_IN_SERVER = ("load", "verify", "run")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_replay_arguments(parser, "for the build (default: as recorded)")


def run(options: argparse.Namespace, context: Context) -> int:
    """Fails if the build does."""
    with Replay(options.folder, context) as replay:
        context.say(f"Replaying {replay.title}, which failed with: {replay.recorded_kind}")
        answer = replay.run({}, replace(replay.limits, deadline_s=options.timeout or replay.limits.deadline_s))
    data = {"kind": answer.kind, "stage": answer.stage, "cause": answer.cause, "recorded": replay.recorded_kind}
    if answer.kind is None:
        text = f"It was declined: {answer.record['declined']}." if "declined" in answer.record else "It builds now."
        if replay.recorded_stage in _IN_SERVER:
            text += " The failure happened later, with real weights and inputs, which a reproducer does not hold."
        context.answer(data, text)
        return SUCCESS
    for text in ("\n".join(answer.log.splitlines()[-_LOG_LINES:]), answer.stacks):
        if text:
            context.say(text)
    text = f"Failed at the stage {answer.stage} ({answer.kind}): {answer.cause}"
    if (answer.kind, answer.stage.partition(":")[0]) != (replay.recorded_kind, replay.recorded_stage.partition(":")[0]):
        text += f"\nThat is not the recorded failure, which was {replay.recorded_kind} at {replay.recorded_stage}."
    context.answer(data, text)
    return FAILED
