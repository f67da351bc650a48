"""Builds the parts that one server keeps across prompts, wires them together, and closes them."""

import logging
import os
import threading
from pathlib import Path
from weakref import WeakKeyDictionary

from torch import nn

from ..backends.kept_files import KEPT_FILES
from ..backends.ops.fastest_attention import CHOOSER
from ..backends.source import checkout_digest
from ..contract import packs
from ..store import KEPT_FOLDER, sweep_scratch
from . import host
from .advice import point_commands_at
from .artifacts.cache import Cache
from .artifacts.history import History
from .artifacts.library import Library
from .artifacts.quarantine import CrashRecorder, cards_that_died_recording, fatal_artifacts
from .blocks.block import Block
from .blocks.fetcher import Fetcher
from .builds.circuit_breaker import CircuitBreaker
from .builds.failure_log import FailureLog
from .builds.full_disks import FullDisks
from .builds.jobs import JobList
from .builds.queue import BuildQueue
from .builds.retry import Retry
from .builds.runner import JobRunner
from .builds.thread import BuildThread
from .dispatch.compiled_calls import CompiledCalls
from .dispatch.flop_share import FlopShare, StepFlops
from .dispatch.ledger import title_of
from .dispatch.outcome import Journal
from .dispatch.region import Dispatch
from .dispatch.run import Run, RunHeading
from .dispatch.tally import Tallies
from .folders import choose_temp_folder
from .graphs import fatal_recordings
from .graphs.cuda_graphs import CudaGraphs
from .graphs.memory import ModelMemory
from .graphs.run_graphs import RunGraphs
from .graphs.whole_step import LastModel
from .options import AUTO, NodeOptions
from .planning.candidate import Records
from .planning.planner import Planner
from .settings import load_settings
from .subjects import Subject
from .switch import ApplySwitch
from .tuning.balance import Balance
from .tuning.judge import Judge
from .tuning.record import ModelRecord, record_name
from .tuning.rotation import Rotation

_WITHOUT_NODE = "everywhere/"
"""Begins the address of a model that the switch has reached."""

log = logging.getLogger("kiln")


class Engine:
    def __init__(self, home: Path) -> None:
        """`home` is Kiln's folder in ComfyUI's user directory."""
        # Taken now, so that a later update of the checkout shows as a difference from the worker's.
        checkout_digest()
        self.settings = load_settings(home)
        self.switch = ApplySwitch(self.settings, home)
        self.temp = choose_temp_folder(self.settings)
        sweep_scratch(self.temp)
        self.cache = Cache(self.settings, home, self.temp)
        point_commands_at(host.comfyui_folder(), self.cache.own.root)
        self.cache.own.sweep()
        for problem in self.settings.problems:
            log.warning("Kiln: %s", problem)

        self.jobs, self.journal = JobList(), Journal()
        self._record_names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._step_records: dict[str, ModelRecord] = {}
        self.failures = FailureLog(self.jobs, self.cache.own.root, self.temp)
        history, breaker, runs = History(self.cache), CircuitBreaker(), self.cache.own.root / "runs"
        _announce_quarantines(runs, history, self.failures)
        CHOOSER.notes, KEPT_FILES.folder = history, self.cache.own.root / KEPT_FOLDER
        self._recorder = CrashRecorder(runs)
        self.library = Library(self.cache, self.temp)
        self._records = Records(self.library, history, breaker, self.failures)
        self.retry = Retry(history, breaker, self.failures, self._step_records.clear)
        self._full_disks = FullDisks(history, breaker, (self.temp, self.cache.own.root))
        runner = JobRunner(self.cache, self.library, history, breaker, self.failures, self.temp)
        self.queue = BuildQueue(self.jobs, host, self.settings.turn_after_s, ram_cap=runner.automatic_cap)
        self._rotation, self.balance = Rotation(self.settings.check_percent / 100), Balance(history)
        runner.on_progress = self.queue.board.note
        runner.on_time_spent = lambda seconds: self.balance.add(spent_s=seconds)
        self.builds = BuildThread(self.queue, runner)
        self._cuda_graphs = CudaGraphs(lambda device: self._recorder.recording_graph(host.card_name(device)))
        self._memories: WeakKeyDictionary[nn.Module, ModelMemory] = WeakKeyDictionary()

    def start_run(
        self,
        subject: Subject,
        node: NodeOptions,
        model: object,
        *,
        may_unload: bool = True,
        kept_blocks: dict[nn.Module, Block] | None = None,
        kept_flops: StepFlops | None = None,
        last_model: LastModel | None = None,
    ) -> Run:
        """`may_unload` is false once this model or a sampler's is loaded, as it must then stay.

        `kept_blocks` carries the blocks' descriptions from run to run. On a GPU, making them takes as long as a step.
        Whole steps are replayed only with `last_model`. If `model` is no torch module, the run can only stand aside.
        """
        self.retry.follow_command_line()
        self._full_disks.retry_if_freed(host.prompt_id())
        self.library.drop_unused()
        name = type(model).__name__
        address = host.address_of(node.node_id) if node.node_id else f"{_WITHOUT_NODE}{name}"
        self.queue.board.begin_run(address, host.title_of(name, node.node_id))
        self.queue.before_sampling(may_unload=may_unload)
        tallies = Tallies()
        planner = Planner(node, self.settings, self._records, self.queue, address, goes_last=subject.runs_once)
        compiled = CompiledCalls(tallies, self.failures, Fetcher() if self.settings.prefetch else None)
        kept_blocks = {} if kept_blocks is None else kept_blocks
        dispatch = Dispatch(subject, node, planner, self.queue, self.failures, tallies, compiled, kept_blocks)
        judge, shortcuts = Judge(self._record_of(model), decides=node.backend == AUTO), None
        if isinstance(model, nn.Module) and self.settings.graphs and not subject.runs_within_step:
            memory = self._memories.setdefault(model, ModelMemory())
            shortcuts = RunGraphs(dispatch, memory, last_model, *self._graphs_or_obstacle())
            compiled.on_short_memory = self._cuda_graphs.clear
        heading = RunHeading(title_of(subject.name, model), id(model), name, node.in_force(self.settings))
        share = FlopShare(kept_flops)
        return Run(
            heading, dispatch, self._recorder, judge, self._rotation, self.balance, self.journal, shortcuts, share
        )

    def set_switch(self, value: str) -> None:
        """Turning it off ends the jobs that it asked for. Raises OSError if the choice cannot be remembered."""
        self.switch.set(value)
        if not self.settings.applies_everywhere:
            self.queue.cancel_under(_WITHOUT_NODE)

    def close(self) -> None:
        """Cancel the builds, and leave no thread, process or scratch folder."""
        self.builds.close()
        self._cuda_graphs.clear()
        self.library.close()
        self._recorder.close()
        self.cache.close()

    def _record_of(self, model: object) -> ModelRecord:
        name = type(model).__name__
        if isinstance(model, nn.Module):
            name = self._record_names.get(model) or self._record_names.setdefault(model, record_name(model))
        return self._step_records.get(name) or self._step_records.setdefault(
            name, ModelRecord(self._records.history, name)
        )

    def _graphs_or_obstacle(self) -> tuple[CudaGraphs | None, str]:
        if not host.has_cuda():
            return None, ""
        history = self._records.history
        if obstacle := host.obstacle_to_cuda_graphs() or fatal_recordings.obstacle(history, host.card_name()):
            return None, obstacle
        host.when_memory_is_short(self._cuda_graphs.give_back)
        return self._cuda_graphs, ""


def _announce_quarantines(runs: Path, history: History, failures: FailureLog) -> None:
    """Of the artifacts that an earlier server died in, or that broke its GPU."""
    found = history.take_announcements()
    found += [fatal_recordings.note_death(history, card) for card in cards_that_died_recording(runs)]
    for entry_id, failure, stacks in fatal_artifacts(runs):
        history.reject(entry_id, failure)
        found.append(failure)
        log.info("Kiln: where the last server died:\n%s", stacks)
    for failure in found:
        failures.add(failure)
        failures.warn(failure)


_engine: Engine | None = None
_creation = threading.Lock()


def engine() -> Engine:
    global _engine
    with _creation:
        if _engine is None:
            import folder_paths

            packs.FOLDERS[:] = folder_paths.get_folder_paths("custom_nodes")
            _engine = Engine(Path(os.path.abspath(folder_paths.get_system_user_directory("kiln"))))
        return _engine
