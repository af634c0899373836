"""A job is the unit of work: one search on one prompt. The engine schedules it, and the strategy decodes through it."""

import math
from collections.abc import Generator, Hashable, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Protocol

import numpy as np

from decodecli.decoding.branch import Branch, Choice
from decodecli.decoding.draws import Draws
from decodecli.decoding.ending import finish_reason, scan_after
from decodecli.decoding.lazy_options import raw_options
from decodecli.decoding.logits_specs import LogitsSpecs
from decodecli.decoding.memory_estimate import estimate_memory, given_chunk
from decodecli.decoding.method import Drafter, Method
from decodecli.decoding.options import Options
from decodecli.decoding.rules import Rules
from decodecli.decoding.stage import Stage
from decodecli.decoding.trace import Fate, Staged, Trace
from decodecli.engine.task import LogitsRequest, Prediction, Task, TaskGenerator
from decodecli.errors import Kind, StepError, out_of_memory
from decodecli.models.logits import WHOLE_ROW

Search = Generator[Sequence[Branch], None, list[Branch]]

RETRIES = "retries"  # The term that says how often backtracking returned to a token's step.
# Backtracking could try every possible sequence, so each output has a limit, which grows with its length.
_MAX_BACKTRACKS = 2000
_MORE_FOR_EACH_TOKEN = 50


class _Strategy(Protocol):
    """The part of a `Strategy` that a job uses."""

    @property
    def samples(self) -> bool: ...
    @property
    def follows_one_path(self) -> bool: ...
    @property
    def hidden_layers(self) -> frozenset[int]: ...
    def rows(self, outputs: int) -> int: ...
    def top_tokens_needed(self, rules: Rules) -> float: ...
    def search(self, job: "Job", root: Branch) -> Search: ...


class Job(Task):
    def __init__(
        self,
        rules: Rules,
        strategy: _Strategy,
        stages: Sequence[Stage],
        sample: int = 0,
        trace: Trace | None = None,
        expected_tokens: tuple[int, ...] | None = None,
    ) -> None:
        """`expected_tokens` is how the output will probably start. By default it is the given tokens or the prefix."""
        rows = strategy.rows(rules.outputs)
        is_explained = trace is not None and bool(trace.steps)  # An explanation reads the options of every stage.
        self._specs = LogitsSpecs(rules, stages, math.inf if is_explained else strategy.top_tokens_needed(rules))
        memory = estimate_memory(self, rules, rows, len(self._specs.exits))
        super().__init__(list(rules.prefills.values()), rows, memory)
        self.rules = rules
        self.task = rules  # An older name for the rules, which plug-ins may use.
        self.strategy = strategy
        self.stages = stages
        self.methods = [stage for stage in stages if isinstance(stage, Method)]
        self.follows_one_path = strategy.follows_one_path
        self.sample = sample  # The job's number among the samples of its prompt.
        self.trace = trace
        self.draws = self._first_draws()
        self.memo: dict[Hashable, Any] = {}  # Stages are immutable and shared, so they keep a job's state here.
        self.fold_depth = 1  # For how many earlier steps `Branch.fold` keeps its values.
        self._backtracks = self._longest = 0

        self.root = Branch(self)
        self.leader = self.root  # The best branch so far. Live views show it, and a failed job's record keeps it.
        self.results: list[Branch] = []

        self._expected_tokens = (rules.given or rules.prefix) if expected_tokens is None else expected_tokens
        self._layers = strategy.hidden_layers | rules.layers
        applied = [stage for stage in stages if type(stage).apply is not Stage.apply]
        self._first_stages: list[Stage] = [stage for stage in applied if isinstance(stage, Method) and stage.runs_first]
        self._other_stages = [stage for stage in applied if stage not in self._first_stages]
        self._vocabulary_filter = [_InVocabulary()] if rules.vocabulary.unknown_ids else []

    # What the engine calls.

    def run(self) -> TaskGenerator:
        """Run the strategy's search. Each list of branches that it yields becomes a list of requests for logits."""
        self.draws = self._first_draws()  # A job that is restarted must not see what its first run left.
        self.memo.clear()
        if self.rules.room < 1:
            self.root.finish_reason = "context"
            self.results = [self.root]
            return
        search = self.strategy.search(self, self.root)
        drafters = [method for method in self.methods if isinstance(method, Drafter) and self.follows_one_path]
        expected = self._expected_tokens
        requests: list[LogitsRequest] = []
        try:
            branches = next(search)
            while True:
                first = branches[0]
                if len(branches) > 1 or not _is_on_path(first, expected):
                    expected = ()
                lookahead = self._next_chunk(first, expected)
                for drafter in () if expected else drafters:
                    lookahead = lookahead or (yield from drafter.propose_draft(first, requests, self.spare_rows))

                requests = [request for branch in branches for request in self._requests_for(branch, len(lookahead))]
                is_shared = lookahead and not first.lookahead  # A strategy's own lookahead comes before a guess.
                with_lookahead = [replace(one, lookahead=lookahead) for one in requests] if is_shared else requests
                try:
                    predictions = yield [
                        *with_lookahead,
                        *(one for drafter in drafters for one in drafter.pinned(first)),
                    ]
                except StepError as error:
                    raise error.at(f"step {first.length + 1}") from None

                self._attach(predictions, branches)
                try:
                    following = next(search)
                finally:
                    for branch in branches:
                        branch.predictions = None
                branches = following
                # Among several candidates none has won yet, so the leader is the branch that the first one extends.
                self.leader = branches[0] if len(branches) == 1 else branches[0].parent or self.root
                if self.leader.length and self.stats.first_token is None:
                    self.stats.first_token = self.stats.elapsed
        except StopIteration as finished:
            self.results = finished.value
            if self.stats.first_token is None:
                self.stats.first_token = self.stats.elapsed
        except MemoryError:
            raise out_of_memory().at(f"step {self.leader.length + 1}") from None
        finally:
            search.close()

    def _first_draws(self) -> Draws:
        recorded = enumerate(self.rules.recorded_terms)
        retries = {step: terms[RETRIES] for step, terms in recorded if RETRIES in terms}
        return Draws(self.rules.seed, self.rules.prompt, self.sample, retries)

    def _requests_for(self, branch: Branch, lookahead: int) -> list[LogitsRequest]:
        """One request for each of `rules.prefills`. Only the main model is asked for hidden states."""
        rules = self.rules
        spec = self._specs.after(branch.length, lookahead)
        window = rules.window_at(branch.length)
        if branch.parent is not None and window == rules.window_at(branch.parent.length):
            own, *others = branch.parent.nodes
            token = (branch.choice.token,)
            main = LogitsRequest(own, token, self._layers, branch.lookahead, spec)
            return [main, *(LogitsRequest(node, token, spec=WHOLE_ROW) for node in others)]
        # The branch is the root, or the window has just slid on, so everything in the window is prefilled.
        in_window = tuple(branch.history()[window.start :].tolist())
        layers = rules.prefill.layers | self._layers
        main = replace(rules.prefill, tokens=in_window, layers=layers, lookahead=branch.lookahead, spec=spec)
        return [main, *(replace(prefill, spec=WHOLE_ROW) for prefill in self.prefills[1:])]

    def _next_chunk(self, branch: Branch, expected: tuple[int, ...]) -> tuple[int, ...]:
        """The expected tokens to run in the same forward pass as `branch`, as a chunked prefill would."""
        window_end = self.rules.window_at(branch.length).stop - len(self.rules.start)
        return expected[branch.length : min(branch.length + given_chunk(len(self._specs.exits)), window_end) - 1]

    def _attach(self, predictions: Sequence[Prediction], branches: Sequence[Branch]) -> None:
        """Give each branch its predictions, which come in the order of the requests."""
        contexts = self.rules.prefills
        for place, branch in enumerate(branches):
            own = predictions[place * len(contexts) : (place + 1) * len(contexts)]
            branch.predictions = dict(zip(contexts, own, strict=True))
            branch.nodes = tuple(prediction.node for prediction in own)

    # What a strategy calls.

    def options(self, branch: Branch, *extra: Stage, may_be_empty: bool = False) -> Options:
        """The tokens that may follow `branch`, after the job's stages. `extra` stages run before the penalties."""
        name, options = self.trail(branch, *extra)[-1]
        if branch.length < len(self.rules.given):
            return options.confined_to(self.rules.given[branch.length])
        if not options.kept and not may_be_empty:
            follows_prefix = 0 < branch.length == len(self.rules.prefix)
            fixes = ["loosen that setting", *(["change the prefix"] if follows_prefix else [])]
            self.fail(branch, f"no token is left after {name}", *fixes, key=name)
        return options

    def trail(self, branch: Branch, *extra: Stage) -> list[Staged]:
        """The model's raw prediction, followed by the options that each stage left."""
        options = raw_options(branch.prediction.logits)
        if not math.isfinite(options.moments.peak):
            self.fail(branch, "the model gave NaN or infinite logits", kind="model")
        if self.rules.on_logprobs:
            options = options.normalised()
        trail = [Staged("raw", options)]
        if (forced := self._forced_after(branch)) is not None:
            trail.append(Staged("forced", Options.only(forced)))
        else:
            trail += self._run_stages(options, branch, (*self._vocabulary_filter, *extra, *self._other_stages))
        if self.trace:
            self.trace.note_trail(branch, trail)
        return trail

    def extend(self, branch: Branch, token: int, options: Options, **terms: float) -> Branch:
        """A new branch with `token` appended, scored against `options` and checked for an ending.

        `terms` are recorded with the token. If a `Method` backtracks, the result is an ancestor of `branch` instead.
        """
        logits = branch.prediction.logits
        raw = raw_options(logits)
        options = options.whole or options
        alternatives = logits.likeliest(self.rules.alternatives)
        likeliest = [other for other, _ in alternatives]
        is_forced = self._forced_after(branch) is not None
        choice = Choice(
            token=int(token),
            logprob=raw.logprob(token),
            final_logprob=options.logprob(token),
            rank=1 + likeliest.index(token) if token in likeliest else raw.rank(token),
            entropy=raw.moments.entropy,
            kept=options.kept,
            forced=is_forced,
            alternatives=alternatives,
            terms={name: term(token) if callable(term) else term for name, term in options.terms.items()} | terms,
        )
        if not is_forced and options.holds(token):
            choice.final_entropy = options.moments.entropy if self.strategy.samples and choice.kept > 1 else 0.0
        if retries := self.draws.retries.get(branch.length):
            choice.terms[RETRIES] = retries
        child = Branch(self, branch, branch.length + 1, choice, branch.logprob + choice.logprob)
        child.scan = scan_after(branch, child)
        child.finish_reason = finish_reason(child)
        if self.trace:
            self.trace.note_choice(branch, child)
        for method in self.methods:
            if (resumed := method.after_token(child)) is not child:
                self._note_backtrack(method, child, resumed)
                return resumed
        return child

    def judge(self, candidate: Branch, fate: Fate) -> None:
        """Say whether a candidate was kept, finished or pruned, so that `explain` and `--tree` can show it."""
        if self.trace:
            self.trace.fates[candidate] = fate

    def fail(self, branch: Branch, cause: str, *fixes: str, key: str | None = None, kind: Kind = "setting") -> NoReturn:
        """End the job with an error. Its record keeps the tokens of `branch`."""
        self.leader = branch
        if kind == "model":  # The usual cause is overflow in a 16-bit type.
            cause += f" (dtype {self.rules.runner.dtype})"
        raise StepError(cause, *fixes, key=key, kind=kind).at(f"step {branch.length + 1}")

    def _note_backtrack(self, method: Method, child: Branch, resumed: Branch) -> None:
        self._backtracks += 1
        self._longest = max(self._longest, child.length)
        if self._backtracks > _MAX_BACKTRACKS + _MORE_FOR_EACH_TOKEN * self._longest:
            cause = f"{method.name} backtracked {self._backtracks:,} times"
            self.fail(resumed, cause, "loosen that setting", key=method.name)
        if self.rules.redraws:
            self.draws.retry(resumed.length)

    def _forced_after(self, branch: Branch) -> int | None:
        forced = self.rules.forced_after(branch.length)
        if forced is not None or branch.length < len(self.rules.given):
            return forced
        return next((token for method in self.methods if (token := method.forced_token(branch)) is not None), None)

    def _run_stages(self, raw: Options, branch: Branch, others: Sequence[Stage]) -> list[Staged]:
        """Run each `Method` that has `runs_first`, and then the other stages.

        Such a method may keep only a few plausible tokens. If a later stage then removes all of them, the step is
        tried again with the method placed after that stage.
        """
        place = 0
        while True:
            options = raw
            trail = []
            with np.errstate(over="ignore", divide="ignore"):  # Extreme settings push values to -inf, as they should.
                for stage in (*others[:place], *self._first_stages, *others[place:]):
                    options = stage.apply(options, branch)
                    trail.append(Staged(stage.name, options))
                    if options.is_empty:
                        break
            others_run = len(trail) - len(self._first_stages)
            if not self._first_stages or options.kept or others_run <= place:
                return trail
            place = others_run


def _is_on_path(branch: Branch, tokens: tuple[int, ...]) -> bool:
    """Whether the branch's last token is the one that `tokens` has at that position."""
    return branch.length <= len(tokens) and (branch.last is None or branch.last.token == tokens[branch.length - 1])


class _InVocabulary(Stage):
    """Removes the ids for which the model has a logit but the tokenizer has no token."""

    key = "vocabulary"

    def apply(self, options: Options, branch: Branch) -> Options:
        return options.remove(branch.job.rules.vocabulary.unknown_ids)
