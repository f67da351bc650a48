"""Plans the calls of one run: it describes each new kind of call, and finds the backends that could serve it."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

import torch

from ...contract import Uncompilable
from ...contract.messages import Request
from ...contract.values import dtype_name
from ...store import Key
from ..artifacts.guards import describe_options
from ..blocks.block import Block, Packs
from ..blocks.call import Call
from ..blocks.regions import is_lone_product
from ..builds.queue import BuildQueue
from ..options import AUTO, NodeOptions
from ..settings import Settings
from . import keys
from .backend_config import BackendConfig, backend_configs
from .call_planner import CallPlanner, CallSite
from .candidate import Candidate, Records
from .drafts import Draft, DraftFirst, draft_config, is_heavy


class Planner:
    def __init__(
        self,
        node: NodeOptions,
        settings: Settings,
        records: Records,
        queue: BuildQueue,
        address: str | None = None,
        *,
        goes_last: bool = False,
    ) -> None:
        self.address, self.tries_all = address, settings.try_all
        is_high_effort = node.options is not None and node.options.effort == "high"
        self.is_thorough = node.backend == AUTO and (settings.try_all or is_high_effort)
        """Whether `auto` times all that it builds, and tries rivals from the first run."""
        self.is_frugal = node.backend == AUTO and not (node.waits or self.is_thorough or settings.mode == "cache-only")
        """Whether a build that would not be repaid is to be left out."""
        self._goes_last = goes_last
        self._node, self._settings, self._records, self._queue = node, settings, records, queue
        self._configs: dict[torch.device, list[BackendConfig]] = {}
        self._known_keys: defaultdict[str | None, list[Key]] = defaultdict(list)
        """By the configuration of their block, so that a full cache does not slow each plan."""
        for key in (*records.library.keys(), *queue.requested_keys()):
            self._known_keys[key.parts.get("configuration")].append(key)
        self._builds: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._is_drafting = False

    def configs(self, device: torch.device) -> list[BackendConfig]:
        if device not in self._configs:
            self._configs[device] = backend_configs(self._settings, self._node, device)
        return self._configs[device]

    def packs(self, device: torch.device) -> Packs:
        """Which quantised layers the likeliest backend takes packed. A lowered precision needs the others unpacked."""
        likeliest = next((config for config in self.configs(device) if config.recipes), self.configs(device)[0])
        if not likeliest.calls_back:
            return None
        return lambda packing: packing.rounds_input or not self._node.lowers_precision

    def for_call(self, cls: type, position: str, block: Block, call: Call) -> CallPlanner | DraftFirst:
        """For a kind of call that this run has not seen."""
        for module in self._records.unimportable.keys() & block.modules:
            raise Uncompilable(self._records.unimportable[module])
        request: Request = {
            "region": cls.__name__,
            "device": str(call.device),
            "skeleton": block.skeleton,
            "call": call.spec,
            "inputs": [(list(shape), dtype_name(dtype)) for shape, dtype in call.layout],
            "weights": [(list(shape), dtype_name(dtype)) for shape, dtype in block.weights.layout()],
            "options": describe_options(call.options),
            "opaque_attention": call.opaque_attention,
        }
        everyone = self.configs(call.device)
        is_for_absent_card = self._settings.target and any(config.card for config in everyone)
        if is_for_absent_card and is_lone_product(block.live.module) and not self._node.lowers_precision:
            raise Uncompilable("a GPU runs a lone layer uncompiled")
        configs = [config for config in everyone if config.key_parts]
        able = [config for config in configs if config.calls_back]
        # Failing these, the others serve the blocks whose trace turns out to call nothing back.
        if (call.opaque_attention or block.calls_back or block.weights.packed) and any(
            config.recipes for config in able
        ):
            configs = able
        configuration = keys.configuration(request)
        known_keys = self._known_keys[configuration]
        candidates = self._candidates(configs, request, block, known_keys)
        title = f"{cls.__name__} {call.form.sizes}"
        site = CallSite(
            title,
            call.options,
            call.input_names(cls),
            position,
            self._builds[configuration],
            self.address,
            self.is_thorough,
            self._goes_last,
        )
        misses = self._records.library.misses if self._settings.mode == "cache-only" else None
        planner = CallPlanner(self._node, self._queue, everyone, candidates, site, misses)
        # One real build would cost the wait for the compiler's start, so the light blocks of a heavy model come along.
        self._is_drafting |= self._node.takes_drafts and is_heavy(request)
        if not (self._is_drafting and (config := draft_config(configs, self._settings))):
            return planner
        draft = Draft(self._records, config, request, block.attributes, known_keys)
        uncounted = replace(site, builds=Counter())
        return DraftFirst(
            CallPlanner(replace(self._node, mode="background"), self._queue, everyone, candidates, site, None),
            CallPlanner(replace(self._node, backend=config.name), self._queue, [config], [draft], uncounted, None),
            planner,
        )

    def _candidates(
        self, configs: list[BackendConfig], request: Request, block: Block, known_keys: list[Key]
    ) -> list[Candidate]:
        """Under `auto`, which can time them, code for all sizes comes first and code for these sizes is its rival."""
        make = partial(Candidate, self._records, call=request, attributes=block.attributes, known_keys=known_keys)
        if self._node.backend != AUTO or self._settings.target or not configs or configs[0].shapes != AUTO:
            return list(map(make, configs))
        # Each backend may have exact code in the cache, but only the first that can build gets more.
        usable = next((config for config in configs if config.recipes), configs[0])
        twins = [replace(each, shapes="static", recipes=each.recipes if each is usable else []) for each in configs]
        return [
            *(make(replace(each, shapes="dynamic")) for each in configs),
            *(make(each, is_exact_twin=True) for each in twins),
        ]
