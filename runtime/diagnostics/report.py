"""The text of the report node: what happened to each region in a prompt's runs, and the settings in force."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .. import host
from ..dispatch.ledger import Account
from ..dispatch.outcome import Journal, Row, RunOutcome
from ..settings import Settings, shown

_COMPILE_NODE = "KilnCompile"


def _row(row: Row) -> str:
    facts = [f"compiled with {row.backend}" if row.backend else "not compiled"]
    facts.append(f"{row.compiled_calls} of {row.compiled_calls + row.eager_calls} calls compiled")
    if row.error is not None:
        facts.append(f"error {row.error:.1e}")
    line = f"{row.region} {row.sizes}".strip() + ": " + ", ".join(facts)
    notes = {"rebuilt": row.rebuilt, "second choice": row.second_choice}
    return "\n    ".join([line, *(f"{name}: {note}" for name, note in notes.items() if note)])


def _rows(rows: Sequence[Row]) -> Iterator[str]:
    """Those that share a reason stand together, and it follows them once."""
    for reason in dict.fromkeys(row.reason for row in rows):
        yield from (_row(row) for row in rows if row.reason == reason)
        if reason:
            yield f"    why: {reason}"


def _run(run: RunOutcome) -> str:
    # Rounded down, so that 100% means all.
    share = (
        [] if run.flop_share is None else [f"{math.floor(1000 * run.flop_share) / 1000:.1%} of its FLOPs ran compiled"]
    )
    return "\n".join(
        [run.headline(), run.calls(), *share, *_rows(run.rows), "", "Node settings", _table(run.node_settings)]
    )


def _account(account: Account) -> str:
    line = f"  {account.title}: {account.seconds:.3g} s, "
    if not account.compiled_s:
        return f"{line}left alone. {account.reason()}"
    gain = "no time without Kiln to compare with"
    if account.eager_s is not None:
        gain = f"{account.eager_s / account.seconds:.1f}× the speed without Kiln"
    return f"{line}{math.floor(100 * account.compiled_s / account.seconds + 1e-9)}% compiled, {gain}"


def _overview(accounts: Sequence[Account]) -> str:
    return "\n".join(["Models in this prompt", *map(_account, accounts)]) if accounts else ""


def _table(values: Mapping[str, tuple[Any, str]]) -> str:
    return "\n".join(f"  {name} = {shown(value)} ({origin})" for name, (value, origin) in values.items())


def _compile_nodes_before(node_id: str) -> Iterator[tuple[str, str]]:
    """Those that this node of the running prompt depends on, each with the kind of model that its name gives."""
    nodes, ids = host.running_prompt(), [node_id]
    for each in ids:
        node = nodes.get(each, {})
        links = (str(value[0]) for value in node.get("inputs", {}).values() if isinstance(value, list) and value)
        ids += [link for link in dict.fromkeys(links) if link not in ids]
        if node.get("class_type", "").startswith(_COMPILE_NODE) and node["inputs"].get("mode") != "off":
            yield each, node["class_type"].removeprefix(_COMPILE_NODE)


def last_report(runs: Sequence[RunOutcome]) -> str:
    """Of the last prompt that had any runs."""
    return "\n\n".join(_run(run) for run in runs if run.prompt_id == runs[-1].prompt_id)


def settings_text(settings: Settings) -> Iterator[str]:
    yield f"Owner's settings\n{_table(settings.in_force())}"
    if settings.problems:
        yield "Problems\n" + "\n".join(f"  {problem}" for problem in settings.problems)


def full_report(journal: Journal, settings: Settings, node_id: str) -> Callable[[], str]:
    """The runs of the current prompt, or else of the last prompt that had any. `node_id` is the report node's.

    It gives a function, since the text changes as the builds that those runs asked for end.
    """
    runs, preface = list(journal.runs), ""
    if not runs:
        preface = "Nothing has run through a Kiln node yet. Connect this node after the sampler."
    elif runs[-1].prompt_id != host.prompt_id():
        preface = "Nothing ran through a Kiln node in this prompt. This is the last prompt in which something did."
    accounts = journal.ledger.accounts()
    ran = {name for run in runs if run.prompt_id == host.prompt_id() for name in (run.kind, run.node_id)}
    idle = {kind for each, kind in _compile_nodes_before(node_id) if not {each, kind} & ran}
    sections = [
        f"Nothing ran through {f'Kiln Compile {kind}'.strip()} in this prompt. Either ComfyUI had no need of the "
        f"{kind or 'model'}, or another pack runs it in a way of its own, which Kiln does not compile."
        for kind in sorted(idle if settings.mode != "off" else ())
    ]
    sections += settings_text(settings)
    return lambda: "\n\n".join(filter(None, [_overview(accounts), preface, last_report(runs), *sections]))
