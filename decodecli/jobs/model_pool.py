"""The models that a job's profiles name: loaded together where they fit, and otherwise in turn."""

import logging
import secrets
from bisect import insort
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from decodecli.errors import DecodeError
from decodecli.jobs.chunks import rows_of, take
from decodecli.jobs.kl import Baseline
from decodecli.models.memory import bytes_to_load, release_memory
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.records.output import Output
from decodecli.records.usage import Usage
from decodecli.workbench.workbench import Workbench

log = logging.getLogger("decodecli")

# Each model decodes a parcel of prompts in its turn. Parcels start small, so that results come soon, and then grow,
# so that passes are full and loads are rare. The largest bounds the work that a kill can lose.
_FIRST_ROWS = 64
_MOST_ROWS = 512
# A parcel of texts to score, in characters. That is small enough for the trees to hold its logits, unless models
# take turns, when loads cost more.
_TEXT_TOGETHER = 4_000
_TEXT_IN_TURN = 64_000

_Shares = dict[str, list[Profile]]  # By model.


class ModelPool:
    """It stands in for a `Workbench`, and runs each profile on the model that its key `model` names."""

    def __init__(self, arguments: Mapping[str, Any], *, warm_up: bool = False) -> None:
        """`arguments` are those of each `Workbench`. With `warm_up`, no profile pays for a model's first pass."""
        self.runtimes: dict[str, dict[str, Any]] = {}
        self._arguments = arguments
        self._warm_up = warm_up
        self._loaded: dict[str, Workbench] = {}
        self._uncounted: dict[str, Usage] = {}  # The warming up of each.
        self._of_dropped = Usage()
        self._takes_turns = False
        self._checked: set[str] = set()  # The names of profiles.

    @property
    def usage(self) -> Usage:
        loaded = (bench.usage.since(self._uncounted[model]) for model, bench in self._loaded.items())
        return sum(loaded, self._of_dropped)

    def generate(self, prompts: Iterable[Prompt], profiles: Sequence[Profile], **options: Any) -> Generator[Output]:
        """As `Workbench.generate`."""
        shares = _by_model(profiles)
        if len(shares) == 1:
            return self._bench(*shares).generate(prompts, profiles, **options)
        self._check(shares, lambda bench, own: bench.generate([], own, **options))
        return self._generate_parcels(iter(prompts), profiles, options)

    def score(self, prompts: Iterable[Prompt], profiles: Sequence[Profile], **options: Any) -> Generator[Output]:
        """As `Workbench.score`. The tokens of later models say how far they depart from the first's."""
        shares = _by_model(profiles)
        if len(shares) == 1:
            return self._bench(*shares).score(prompts, profiles, **options)
        self._check(shares, lambda bench, own: bench.score([], own, **options))
        return self._score_parcels(iter(prompts), profiles, options)

    def _check(self, shares: _Shares, start: Callable[[Workbench, list[Profile]], object]) -> None:
        """A model that cannot load, or a setting that does not suit it, is found before any work is done."""
        for model in reversed(shares):  # The first is needed first, so it is loaded last.
            names = {profile.name for profile in shares[model]}
            if names <= self._checked:
                continue
            try:
                start(self._bench(model), shares[model])
                self._checked |= names
            except DecodeError as error:
                if model in str(error):
                    raise
                raise error.at(model) from None

    def _generate_parcels(
        self, prompts: Iterator[Prompt], profiles: Sequence[Profile], options: Mapping[str, Any]
    ) -> Generator[Output]:
        rows = _FIRST_ROWS
        while parcel := _prepared(take(prompts, rows / rows_of(profiles))):
            turns = (self._bench(model).generate(parcel, own, **options) for model, own in _by_model(profiles).items())
            yield from _in_order(turns, parcel, profiles)
            rows = min(2 * rows, _MOST_ROWS)

    def _score_parcels(
        self, prompts: Iterator[Prompt], profiles: Sequence[Profile], options: Mapping[str, Any]
    ) -> Generator[Output]:
        while parcel := _prepared(take(prompts, _TEXT_IN_TURN if self._takes_turns else _TEXT_TOGETHER, _length)):
            yield from _in_order(self._scoring_turns(parcel, _by_model(profiles), options), parcel, profiles)

    def _scoring_turns(
        self, parcel: list[Prompt], shares: _Shares, options: Mapping[str, Any]
    ) -> Iterator[Iterable[Output]]:
        first, *later = shares
        outputs = list(self._bench(first).score(parcel, shares[first], **options))
        yield outputs
        baseline = Baseline(self._bench(first), outputs, stays_loaded=not self._takes_turns)
        for model in later:
            yield baseline.compare(self._bench(model), self._bench(model).score(parcel, shares[model], **options))

    def _bench(self, model: str) -> Workbench:
        if model not in self._loaded:
            if self._loaded and not self._has_room_for(model):
                self._drop_all()
            bench = Workbench(model, **self._arguments)
            if self._warm_up:
                list(bench.generate([[0]], {"strategy": "greedy", "max_new_tokens": 2}))
            self._loaded[model] = bench
            self._uncounted[model] = bench.usage
            self.runtimes[model] = bench.runtime
        return self._loaded[model]

    def _has_room_for(self, model: str) -> bool:
        if self._takes_turns:
            return False
        needed = bytes_to_load(model, self._arguments["revision"], self._arguments["trust_remote_code"])
        return all(needed <= bench.free_memory for bench in self._loaded.values())

    def _drop_all(self) -> None:
        if not self._takes_turns:
            log.warning("the models do not fit in memory together, so they are loaded in turn")
        self._takes_turns = True
        self._of_dropped = replace(self.usage, cache_bytes=0)
        self._loaded.clear()
        release_memory()


def _by_model(profiles: Sequence[Profile]) -> _Shares:
    shares: _Shares = {}
    for profile in profiles:
        assert profile.about.model is not None
        shares.setdefault(profile.about.model, []).append(profile)
    return shares


def _prepared(parcel: Sequence[Prompt]) -> list[Prompt]:
    """Each prompt has its row, and one fresh seed for all the models."""
    return [
        replace(prompt, row=prompt.row or row, seed=secrets.randbits(32) if prompt.seed is None else prompt.seed)
        for row, prompt in enumerate(parcel, 1)
    ]


def _length(prompt: Prompt) -> int:
    return len(str(prompt.reference_ids or prompt.reference or prompt.as_given))


def _in_order(
    turns: Iterator[Iterable[Output]], parcel: Sequence[Prompt], profiles: Sequence[Profile]
) -> Generator[Output]:
    """Each model's outputs, merged by prompt, then profile, then index. They go out during the last model's turn."""
    rows = {prompt.row: place for place, prompt in enumerate(parcel)}
    names = {profile.name: place for place, profile in enumerate(profiles)}
    last_model = {profile.name for profile in list(_by_model(profiles).values())[-1]}

    def place(output: Output) -> tuple[int, int, int]:
        return rows[output.row], names[output.profile], output.index

    waiting: list[Output] = []
    try:
        for turn in turns:
            for output in turn:
                insort(waiting, output, key=place)
                while output.profile in last_model and waiting and place(waiting[0]) <= place(output):
                    yield waiting.pop(0)
    except (KeyboardInterrupt, DecodeError):
        yield from waiting  # What is finished is not lost.
        raise
    yield from waiting
