"""Runs profiles on several models. The models stay loaded together if they fit, and are otherwise loaded in turn."""

import secrets
from bisect import insort
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import Any

from decodecli.errors import DecodeError, log
from decodecli.jobs.chunks import next_chunk, sequences_per_prompt
from decodecli.jobs.kl import Baseline
from decodecli.models.load_size import bytes_to_load
from decodecli.models.memory import release_memory
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.records.identity import is_url
from decodecli.records.output import Output, Usage
from decodecli.workbench.workbench import Call, Workbench

# Each model decodes a chunk of prompts in its turn. Chunks start small, so that the first results come soon, and
# then grow, so that batches are full and loads are rare. The largest size bounds the work lost if the job is killed.
_FIRST_ROWS = 64
_MOST_ROWS = 512
# The characters in a chunk of texts to score. The first size lets the prefix caches hold the chunk's logits. The
# second is for models that are loaded in turn, where loading costs more than recomputing.
_TEXT_TOGETHER = 4_000
_TEXT_IN_TURN = 64_000

_ByModel = dict[str, list[Profile]]


class ModelPool:
    """Used like a `Workbench`, but runs each profile on the model that the profile's key `model` names."""

    def __init__(
        self, arguments: Mapping[str, Any], *, warm_up: bool = False, servers: Mapping[str, Mapping[str, Any]] = {}
    ) -> None:
        """`arguments` go to each local `Workbench`. `warm_up` runs its slow first pass before anything is timed.

        The argument `revision` may also map each model to its own revision.
        `servers` has the arguments for each URL that the user gave. No other URL is contacted, whatever names it.
        """
        self.runtimes: dict[str, dict[str, Any]] = {}
        self._arguments = arguments
        self._warm_up = warm_up
        self._servers = servers
        self._connected: dict[str, Workbench] = {}  # Servers take no memory here, so they are never dropped.
        self._loaded: dict[str, Workbench] = {}
        self._uncounted: dict[str, Usage] = {}  # The usage of each model's warm-up.
        self._of_dropped = Usage()
        self._takes_turns = False

    @property
    def usage(self) -> Usage:
        loaded = (bench.usage.since(self._uncounted[model]) for model, bench in self._loaded.items())
        return sum((*loaded, *(bench.usage for bench in self._connected.values())), self._of_dropped)

    def check(self, profiles: Sequence[Profile]) -> None:
        """Load each model and check its profiles, so that an error is found before any work is done."""
        by_model = _by_model(profiles)
        # Servers come first, since they answer at once. The first local model is needed first, so it is loaded last.
        for model in [*filter(is_url, by_model), *filterfalse(is_url, reversed(by_model))]:
            self._bench(model)  # An error in loading names the model already.
            try:
                self._bench(model).check(by_model[model])
            except DecodeError as error:
                raise (error.at(model) if len(by_model) > 1 else error) from None

    def generate(self, prompts: Iterable[Prompt], profiles: Sequence[Profile], **options: Any) -> Generator[Output]:
        """Like `Workbench.generate`."""
        by_model = _by_model(profiles)
        if len(by_model) == 1:
            return self._bench(*by_model).generate(prompts, profiles, **options)
        return self._generate_chunks(iter(prompts), profiles, options)

    def score(self, prompts: Iterable[Prompt], profiles: Sequence[Profile], **options: Any) -> Generator[Output]:
        """Like `Workbench.score`. The tokens of each later model also get their KL divergence from the first model."""
        by_model = _by_model(profiles)
        if len(by_model) == 1:
            return self._bench(*by_model).score(prompts, profiles, **options)
        return self._score_chunks(iter(prompts), profiles, options)

    def _generate_chunks(
        self, prompts: Iterator[Prompt], profiles: Sequence[Profile], options: Mapping[str, Any]
    ) -> Generator[Output]:
        rows = _FIRST_ROWS
        while chunk := _with_rows_and_seeds(next_chunk(prompts, rows / sequences_per_prompt(profiles))):
            turns = (self._bench(model).generate(chunk, own, **options) for model, own in _by_model(profiles).items())
            yield from _merged(turns, chunk, profiles)
            rows = min(2 * rows, _MOST_ROWS)

    def _score_chunks(
        self, prompts: Iterator[Prompt], profiles: Sequence[Profile], options: Mapping[str, Any]
    ) -> Generator[Output]:
        while chunk := next_chunk(prompts, _TEXT_IN_TURN if self._takes_turns else _TEXT_TOGETHER, _length):
            chunk = _with_rows_and_seeds(chunk)
            yield from _merged(self._scoring_turns(chunk, _by_model(profiles), options), chunk, profiles)

    def _scoring_turns(
        self, chunk: list[Prompt], by_model: _ByModel, options: Mapping[str, Any]
    ) -> Iterator[Iterable[Output]]:
        first, *later = by_model
        outputs = list(self._bench(first).score(chunk, by_model[first], **options))
        yield outputs
        baseline = Baseline(self._bench(first), outputs, stays_loaded=not self._takes_turns)
        for model in later:
            yield baseline.compare(self._bench(model), self._bench(model).score(chunk, by_model[model], **options))

    def _bench(self, model: str) -> Workbench:
        if is_url(model):
            return self._server(model)
        if model not in self._loaded:
            if self._loaded and not self._has_room_for(model):
                self._drop_all()
            bench = Workbench(model, **self._arguments_for(model))
            if self._warm_up:
                list(bench.generate([[0]], {"strategy": "greedy", "max_new_tokens": 2}))
            self._loaded[model] = bench
            self._uncounted[model] = bench.usage
            self.runtimes[model] = bench.runtime
        return self._loaded[model]

    def _arguments_for(self, model: str) -> Mapping[str, Any]:
        revision = self._arguments.get("revision")
        return {**self._arguments, "revision": revision.get(model)} if isinstance(revision, dict) else self._arguments

    def _server(self, url: str) -> Workbench:
        if url not in self._servers:
            raise url_outside_flag()
        if url not in self._connected:
            self._connected[url] = Workbench(url, **self._servers[url])
            self.runtimes[url] = self._connected[url].runtime
        return self._connected[url]

    def _has_room_for(self, model: str) -> bool:
        if self._takes_turns:
            return False
        given = self._arguments_for(model)
        needed = bytes_to_load(model, given["revision"], given["trust_remote_code"], given.get("runner", "auto"))
        return all(needed <= bench.free_memory for bench in self._loaded.values())

    def _drop_all(self) -> None:
        if not self._takes_turns:
            log.warning("the models do not fit in memory together, so they are loaded in turn")
        self._takes_turns = True
        self._of_dropped = replace(self.usage, cache_bytes=0)
        self._loaded.clear()
        release_memory()


def url_outside_flag() -> DecodeError:
    cause = "a profile or a grid cannot name a server, so that no file can send your prompts elsewhere"
    return DecodeError(cause, "give the URL with --model", key="model")


def _by_model(profiles: Sequence[Profile]) -> _ByModel:
    by_model: _ByModel = {}
    for profile in profiles:
        assert profile.about.model is not None
        by_model.setdefault(profile.about.model, []).append(profile)
    return by_model


def _with_rows_and_seeds(chunk: Sequence[Prompt]) -> list[Prompt]:
    """Give each prompt its row number, and one fresh seed that all the models share."""
    return [
        replace(prompt, row=prompt.row or row, seed=secrets.randbits(32) if prompt.seed is None else prompt.seed)
        for row, prompt in enumerate(chunk, 1)
    ]


def _length(prompt: Prompt) -> int:
    return len(str(prompt.reference_ids or prompt.reference or prompt.as_given))


def _merged(
    turns: Iterator[Iterable[Output]], chunk: Sequence[Prompt], profiles: Sequence[Profile]
) -> Generator[Output]:
    """Each model's outputs, merged by prompt, then profile, then index. They are yielded in the last model's turn."""
    rows = {prompt.row: place for place, prompt in enumerate(chunk)}
    names = {profile.name: place for place, profile in enumerate(profiles)}
    last_model = {profile.name for profile in list(_by_model(profiles).values())[-1]}

    def place(output: Output) -> tuple[int, int, int]:
        return rows[output.row], names[output.profile], output.index

    waiting: list[Output] = []
    turn: Iterable[Output] = ()
    try:
        for turn in turns:
            for output in turn:
                insort(waiting, output, key=place)
                while output.profile in last_model and waiting and place(waiting[0]) <= place(output):
                    yield waiting.pop(0)
    except (KeyboardInterrupt, DecodeError):
        # The outputs that have finished are not lost.
        yield from sorted([*waiting, *(turn.poll() if isinstance(turn, Call) else ())], key=place)
        raise
    yield from waiting
