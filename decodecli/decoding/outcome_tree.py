"""The explored part of the tree of all outputs, and the best-first search that extends it.

All the probability is at all times in one of two places: the `finished` outputs, or the `frontier` of prefixes.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from decodecli.decoding.branch import Branch, FoldCache
from decodecli.decoding.draws import Draws, Stream
from decodecli.decoding.job import Job
from decodecli.decoding.options import Options
from decodecli.decoding.stage import Stage
from decodecli.errors import StepError
from decodecli.models.arrays import Floats, Ints, largest

Steps = Generator[Sequence[Branch], None, None]  # A part of a search, which asks for logits as a strategy does.

WIDTH = 16  # The most branches in one step. It is fixed, so that the batch size cannot change a result.
_MOST_CHILDREN = 32  # One row of logits adds at most this many prefixes. One more entry stands for its other tokens.
_BATCH_SPREAD = 8  # A batch holds only prefixes whose probability is within this factor of the best one's.


class Fork(NamedTuple):
    """Where a prefix leaves the followed output. If no output is followed, every prefix leaves it at length 0."""

    length: int  # The number of tokens that they share.
    token: int | None = None  # The prefix's next token, if it has one yet.


@dataclass(slots=True, eq=False)
class Prefix:
    """All the outputs that start with a branch, other than those whose next token is in `listed`."""

    branch: Branch
    mass: float  # Their total probability, given the tokens before the fork.
    best: float  # No single token sequence among them is likelier than this.
    fork: Fork
    is_right: bool = False  # Whether all of them are certain to be graded right.
    listed: Ints | None = None  # The next tokens that have entries of their own.


_Heap = list[tuple[float, int, Prefix]]


class OutcomeTree:
    def __init__(self, job: Job, budget: int, stays_right: Callable[[Branch], bool]) -> None:
        self.job = job
        self.budget = budget
        self.spent = 0  # The tokens that have been run through the model.
        self.finished: list[Prefix] = []
        self.followed: list[float] = []  # The probability of each token of the followed output.
        self.stays_right = stays_right
        self.random = np.random.default_rng(int(job.draws.number(0, "outcomes") * 2**52))
        self._undecided: _Heap = []
        self._right: _Heap = []
        self._undecided_mass = 0.0
        # The prefixes that were split before the last step, and how many of their children needed more search.
        self._inner_splits = self._open_children = 0
        self._order = itertools.count()
        self._largest_masses: list[float] = []  # A min-heap. The budget can never reach a prefix below all of these.
        job.draws = _NoDraws(job.stages)
        job.fold_depth = job.rules.limit  # The branches of one step differ in length, so `run` drops the old values.

    @property
    def left(self) -> int:
        return self.budget - self.spent

    @property
    def undecided(self) -> list[Prefix]:
        return [prefix for _, _, prefix in self._undecided]

    @property
    def frontier(self) -> list[Prefix]:
        return [prefix for _, _, prefix in (*self._undecided, *self._right)]

    # Running the model.

    def cost(self, branch: Branch) -> int:
        """The tokens that must run for the logits after a branch: its last one, and any whose KV state is gone."""
        if branch.parent is None:
            return len(self.job.prefills)  # A prompt counts as one token.
        total = 0
        for node in branch.parent.nodes:
            tokens = 1
            while tokens < branch.length and node.state is None and node.parent:
                # A recurrent state further back is not pinned, so it may be dropped before the forward pass.
                node = node if node.state_is_droppable else node.parent
                tokens += 1
            total += tokens
        return total

    def cost_to_finish(self, branch: Branch) -> int:
        """The most tokens that must run to finish a branch."""
        lengths = range(branch.length + 1, self.job.rules.limit)
        has_cache = self.job.rules.runner.capabilities.resumes != "never"
        tokens = len(lengths) if has_cache else len(lengths) * (lengths.start + lengths.stop - 1) // 2
        return self.cost(branch) + tokens * len(self.job.prefills)

    def run(self, branches: Sequence[Branch], cost: int) -> Steps:
        """Get the logits after these branches."""
        self.spent += cost
        # A stage's running value may be as large as the vocabulary, so only those that this step extends are kept.
        parents = {branch.parent for branch in branches}
        for cache in self.job.memo.values():
            if isinstance(cache, FoldCache):
                cache.keep_only(parents)
        yield branches

    def next_tokens(self, branch: Branch, listed: Ints | None = None) -> tuple[Options, Floats]:
        """The options after all stages, and their probabilities in float64, given that none in `listed` is taken."""
        options = self.job.options(branch, may_be_empty=True).present()
        values = options.values.astype(np.float64)
        # Some runners round differently in another batch, and a filter may then keep only tokens that are listed.
        if listed is not None and len(taken := options.positions(listed)) < len(values):
            values[taken] = -np.inf
        weights = np.exp(values - values.max(initial=-np.inf))
        return options, weights / weights.sum()

    def extend(self, branch: Branch, token: int, options: Options) -> Branch:
        child = self.job.extend(branch, token, options)
        if child.parent is not branch:
            raise StepError("a stage backtracks, so an output's probability is not a product over its tokens")
        return child

    # Growing the tree.

    def follow(self, tokens: Sequence[int]) -> Steps:
        """Start the tree along an output, which may be empty. Every way to leave that output joins the frontier."""
        branch = self.job.root
        is_right = False
        for step, token in enumerate(tokens, 1):
            if branch.finish_reason:
                cause = f"under these settings the output would end after {step - 1} of its {len(tokens)} tokens"
                raise StepError(cause, "loosen the stops or the length limit")
            yield from self.run([branch], len(self.job.prefills))  # The job runs these tokens in chunks.
            options, probabilities = self.next_tokens(branch)
            own = options.positions([token])
            self.followed.append(float(probabilities[own].sum()))
            probabilities[own] = 0
            parent = Prefix(branch, 1.0, 1.0, Fork(branch.length), is_right)
            self._add(self._children(parent, options, probabilities, [token]))
            branch = self.extend(branch, token, options)
            is_right = is_right or self.stays_right(branch)
        self._add([Prefix(branch, 1.0, 1.0, Fork(branch.length), is_right)])

    def narrow(self, least: int, reserve: int) -> Steps:
        """Expand the likeliest undecided prefixes, for as long as that narrows an interval faster than sampling would.

        The search runs until `least` tokens are spent in any case, and always leaves `reserve` tokens.
        """
        history = [(self.spent, self._undecided_mass)]
        while batch := self._take([self._undecided], self.left - reserve):
            yield from self._expand(batch)
            history.append((self.spent, max(self._undecided_mass, 0.0)))
            # The interval's width is proportional to the undecided mass over the square root of the tokens left.
            (spent_then, mass_then), (_, mass) = history[len(history) // 2 - 1], history[-1]
            has_paid = mass * math.sqrt(self.budget - spent_then) < mass_then * math.sqrt(self.left)
            if self.spent >= least and not has_paid and not self._may_exhaust(self.left - reserve):
                break

    def _may_exhaust(self, tokens: int) -> bool:
        """Whether these tokens should decide every prefix, if the tree goes on branching as it has so far."""
        if len(self._undecided) > tokens:
            return False
        branching = self._open_children / max(self._inner_splits, 1)
        lengths = Counter(prefix.branch.length for prefix in self.undecided)
        level = total = 0.0
        for length in range(min(lengths, default=0), self.job.rules.limit):
            level = level * branching + lengths.pop(length, 0)
            total += level * len(self.job.prefills)
            if total > tokens or (level < 1 and not lengths):
                break
        return total <= tokens

    def list_outputs(self, wanted: int, tokens: int) -> Steps:
        """Spend up to `tokens` on the likeliest prefixes.

        If the probability is spread thin, a best-first search finishes no output. So while fewer than `wanted` are
        finished, the end of the allowance goes to finishing the best prefixes greedily.
        """
        end = self.spent + tokens
        heaps = [self._undecided, self._right]
        while any(heaps):
            missing = wanted - len(self.finished)
            to_finish = self.cost_to_finish(min(heap[0] for heap in heaps if heap)[2].branch)
            greedy = max(min(missing * to_finish, max(tokens // 2, to_finish)), 0)
            if batch := self._take(heaps, end - self.spent - greedy):
                yield from self._expand(batch)
                continue
            rows = max(min(missing, (end - self.spent) // to_finish), 1)
            if not (batch := self._take(heaps, end - self.spent, rows, spread=math.inf)):
                return
            yield from self._finish_greedily(batch, end)

    def _take(
        self, heaps: Sequence[_Heap], tokens: int, rows: int = WIDTH, spread: float = _BATCH_SPREAD
    ) -> list[Prefix]:
        """Remove the likeliest prefixes from the frontier, as many as `tokens` pay for."""
        batch: list[Prefix] = []
        while len(batch) < min(rows, WIDTH) and any(heaps):
            heap = min(filter(None, heaps), key=lambda heap: heap[0])
            prefix = heap[0][2]
            tokens -= self.cost(prefix.branch)
            if tokens < 0 or (batch and prefix.best < batch[0].best / spread):
                break
            heapq.heappop(heap)
            self._undecided_mass -= 0 if prefix.is_right else prefix.mass
            batch.append(prefix)
        return batch

    def _expand(self, batch: Sequence[Prefix]) -> Steps:
        yield from self._run_prefixes(batch)
        for prefix in batch:
            self._add(self._split(prefix))

    def _finish_greedily(self, batch: list[Prefix], end: int) -> Steps:
        while batch:
            while batch and self.spent + sum(self.cost(prefix.branch) for prefix in batch) > end:
                self._add([batch.pop()])
            if batch:
                yield from self._run_prefixes(batch)
            splits = [parts for prefix in batch if (parts := self._split(prefix))]
            batch = [parts.pop(0) for parts in splits if not parts[0].branch.finish_reason]
            for parts in splits:
                self._add(parts)

    def _run_prefixes(self, batch: Sequence[Prefix]) -> Steps:
        branches = [prefix.branch for prefix in batch]
        yield from self.run(branches, sum(map(self.cost, branches)))

    def _split(self, prefix: Prefix) -> list[Prefix]:
        """The entries that replace a prefix whose logits have arrived, with the likeliest first."""
        options, probabilities = self.next_tokens(prefix.branch, prefix.listed)
        if options.is_empty:  # Sampling fails here, so the failure is an outcome too.
            prefix.branch.finish_reason = "error"
            return [prefix]
        children = self._children(prefix, options, probabilities, [])
        if prefix.branch.length + 1 < self.job.rules.limit:
            self._inner_splits += 1
            self._open_children += sum(not (one.branch.finish_reason or one.is_right) for one in children)
        return children

    def _children(self, parent: Prefix, options: Options, probabilities: Floats, listed: list[int]) -> list[Prefix]:
        """An entry for each of the likeliest tokens, and one for all the others. This changes `probabilities`."""
        # Making a branch takes time, so a long row's unlikely tokens get none unless the search comes back for them.
        is_new_and_long = parent.listed is None and len(probabilities) > _MOST_CHILDREN
        floor = self._largest_masses[0] if is_new_and_long and len(self._largest_masses) >= 2 * self.budget else 0.0
        children: list[Prefix] = []
        for position in largest(probabilities, _MOST_CHILDREN).tolist():
            mass = parent.mass * float(probabilities[position])
            if mass <= (floor if children else 0.0):
                break
            token = int(options.ids[position])
            child = self.extend(parent.branch, token, options)
            fork = parent.fork._replace(token=token) if parent.fork.token is None else parent.fork
            children.append(Prefix(child, mass, mass, fork, parent.is_right or self.stays_right(child)))
            listed.append(token)
            probabilities[position] = 0
        if mass := parent.mass * float(probabilities.sum()):
            best = parent.mass * float(probabilities.max())
            every = np.array(listed, np.int32)
            every = every if parent.listed is None else np.append(parent.listed, every)
            children.append(Prefix(parent.branch, mass, best, parent.fork, parent.is_right, every))
        return children

    def _add(self, prefixes: Sequence[Prefix]) -> None:
        for prefix in prefixes:
            if prefix.branch.finish_reason:
                self.finished.append(prefix)
            else:
                heap = self._right if prefix.is_right else self._undecided
                heapq.heappush(heap, (-prefix.best, next(self._order), prefix))
                self._undecided_mass += 0 if prefix.is_right else prefix.mass
            push = heapq.heappush if len(self._largest_masses) < 2 * self.budget else heapq.heappushpop
            push(self._largest_masses, prefix.best)


class _NoDraws(Draws):
    """Catches a plug-in's stage that uses random numbers without declaring `by_chance`."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        super().__init__(0, (), 0)
        # These stages have said that the numbers make no difference, as XTC does at a probability of 1.
        self._declared = [stage.name for stage in stages if type(stage).by_chance is not Stage.by_chance]

    def uniform(self, step: int, ids: Ints, stream: Stream = "") -> Floats:
        if stream in self._declared:
            return super().uniform(step, ids, stream)
        raise StepError(f"the stage {stream!r:.40} draws random numbers, so a token has no single probability")
