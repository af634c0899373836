"""The chance of ending right along a saved output, and the step at which that chance falls most.

Index t of every array stands for the output's first t tokens. The budget goes to three things in turn:

1. The search gives certain bounds at every t, which may settle the question.
2. A noisy binary search locates the fall. It fits a chance that changes once, and samples where it would learn most.
3. New samples measure the chance around the fall and elsewhere. Only these are reported, since the binary search
   picks each step by its earlier results, which biases their means.
"""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np

from decodecli.decoding.branch import Branch
from decodecli.decoding.outcome_sampling import Grading, Samples, sample
from decodecli.decoding.outcome_tree import WIDTH, Fork, OutcomeTree, Steps
from decodecli.models.arrays import Floats
from decodecli.records.outcomes import Chance

_LEVELS = np.array([0, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97, 1])  # The chances that the fit considers.
_LEVEL_SLACK = 0.08  # Every chance is this close to a level.
_OUTLIERS = 0.02  # A real chance changes more than once, so no single sample may rule out a level.
_RULED_OUT = -60.0  # The log prior of a fit that breaks a certain bound.
_ROUNDING = 1e-9

_SEARCH_SHARE = 0.05  # The share of the budget that the search gets even if it decides little.
_LOCATING_SHARE = 0.75  # The binary search may take this share of the rest, and half of what remains if still in doubt.
_SURE = 0.995
_LIKELY = 0.9
_HAS_FALLEN = 0.9  # A turning point is named if the fit gives some fall this probability.
_MOST_ALTERNATIVES = 3
_MOST_OTHER_STEPS = 32
_SAMPLES_FOR_A_STEP = 10  # Further steps are measured only if each can have about this many samples.


@dataclass
class Turning:
    chances: dict[int, Chance]  # By the number of tokens given.
    length: int | None  # The number of tokens up to and including the turning point.
    confidence: float | None
    alternatives: dict[int, tuple[float, Chance]]  # By token: its probability, and the chance after it.


def find_turning_point(tree: OutcomeTree, grading: Grading, start: int) -> Generator[Sequence[Branch], None, Turning]:
    """`tree` has followed the output, whose first `start` tokens are not examined."""
    yield from tree.narrow(tree.spent + int(_SEARCH_SHARE * tree.budget), reserve=0)
    path = _Path(tree, grading, start)
    yield from path.locate(int(_LOCATING_SHARE * tree.left), _SURE)
    if path.turning_point()[0] is not None:  # Measuring around a step that is in doubt would be worth less.
        yield from path.locate(tree.left // 2, _LIKELY)

    length, _ = path.turning_point()
    if length is not None:
        yield from path.measure([length - 1, length], [], tree.left // 2)
    length, confidence = path.turning_point()
    around = [] if length is None else [length - 1, length]
    forks = [] if length is None else path.promising_forks(length - 1)
    spare = int(tree.left / (_SAMPLES_FOR_A_STEP * path.sample_cost)) - len(forks)
    count = min(max(spare, 1 if around else 3), _MOST_OTHER_STEPS)
    others = np.linspace(start, len(tree.followed), count, endpoint=False).astype(int).tolist()
    yield from path.measure([*around, *others], forks, tree.left)
    alternatives = {} if length is None else path.alternatives(length - 1)
    return Turning(dict(sorted(path.chances.items())), length, confidence, alternatives)


class _Path:
    def __init__(self, tree: OutcomeTree, grading: Grading, start: int) -> None:
        self._tree = tree
        self._grading = grading
        self._followed = np.array(tree.followed)
        self._prefixes = tree.undecided
        self._masses = np.array([prefix.mass for prefix in self._prefixes])
        self._forks_at = np.array([prefix.fork.length for prefix in self._prefixes], np.intp)

        self._by_fork: dict[Fork, Floats] = {}  # The mass that is right, the mass that is undecided, and all of it.
        decided = tree.finished + [prefix for prefix in tree.frontier if prefix.is_right]
        shares = [(score, 0, 1) for score in grading.scores(decided)] + [(0, 1, 1)] * len(self._prefixes)
        totals = np.zeros((len(self._followed) + 1, 3))
        for prefix, share in zip(decided + self._prefixes, shares, strict=True):
            masses = prefix.mass * np.array(share)
            self._by_fork[prefix.fork] = masses + self._by_fork.get(prefix.fork, 0)
            totals[prefix.fork.length] += masses
        for length in reversed(range(len(self._followed))):
            totals[length] += self._followed[length] * totals[length + 1]
        self._right, self._undecided, _ = totals.T

        self.chances = {
            length: self._chance(length, []) for length in range(start, len(totals)) if not self._undecided[length]
        }
        self._fork_chances: dict[Fork, Chance] = {}
        self._fork_scores: dict[Fork, list[float]] = {}  # The scores of all the samples so far.
        self._samples = self._sample_tokens = 0
        self._fit = _SingleChange(self._right, self._undecided, self._followed)

    @property
    def sample_cost(self) -> float:
        """The mean number of tokens in a sample."""
        return self._sample_tokens / self._samples if self._samples else len(self._followed) / 2 + 1

    def turning_point(self) -> tuple[int | None, float | None]:
        return self._fit.turning_point()

    def locate(self, tokens: int, confidence: float) -> Steps:
        """Sample until the fit gives one step this probability, or the tokens are spent."""
        end = self._tree.spent + tokens
        # A round is about a sixteenth of the allowance. Wider rounds would be faster, but adapt less.
        rows = min(max(round(tokens / 16 / self.sample_cost), 2), WIDTH)
        while (self.turning_point()[1] or 0) < confidence and (length := self._fit.most_informative()) is not None:
            group = Samples(self._prefixes, self._weights_after(length), end - self._tree.spent, rows)
            [scores] = yield from self._run([group])
            if not scores:
                return
            self._fit.observe(length, scores)

    def measure(self, lengths: Sequence[int], forks: Sequence[Fork], tokens: int) -> Steps:
        """Share the tokens equally among those of the lengths that have no chance yet, and the forks."""
        lengths = [length for length in dict.fromkeys(lengths) if length not in self.chances]
        weights = [self._weights_after(length) for length in lengths]
        weights += [self._masses * [prefix.fork == fork for prefix in self._prefixes] for fork in forks]
        scores = yield from self._run([Samples(self._prefixes, one, tokens // len(weights)) for one in weights])
        for length, own in zip(lengths, scores, strict=False):
            if own:
                self.chances[length] = self._chance(length, own)
                self._fit.observe(length, own)
        for fork, own in zip(forks, scores[len(lengths) :], strict=True):
            if own:
                self._fork_chances[fork] = self._fork_chance(fork, own)

    def promising_forks(self, length: int) -> list[Fork]:
        """The other tokens after this length that seem to lead to the most right outputs, and are still undecided."""

        def promise(fork: Fork) -> float:
            right, undecided, _ = self._by_fork[fork]
            scores = self._fork_scores.get(fork, [])
            return float(right + undecided * (sum(scores) + 0.5) / (len(scores) + 1))

        forks = sorted(self._forks_after(length), key=promise, reverse=True)[:_MOST_ALTERNATIVES]
        return [fork for fork in forks if self._by_fork[fork][1]]

    def alternatives(self, length: int) -> dict[int, tuple[float, Chance]]:
        """The other tokens after this length that do better than the output's own, with the most helpful first."""
        own = self.chances.get(length + 1) or self._chance(length + 1, [])
        found = {}
        for fork in self._forks_after(length):
            chance = self._fork_chances.get(fork) or self._fork_chance(fork, [])
            is_known = chance.samples or chance.at_least == chance.at_most
            if fork.token is not None and is_known and chance.probability > own.probability + _ROUNDING:
                found[fork.token] = (float(self._by_fork[fork][2]), chance)
        ranked = sorted(found, key=lambda token: -found[token][0] * found[token][1].probability)
        return {token: found[token] for token in ranked[:_MOST_ALTERNATIVES]}

    def _forks_after(self, length: int) -> list[Fork]:
        return [fork for fork in self._by_fork if fork.length == length and fork.token is not None]

    def _weights_after(self, length: int) -> Floats:
        """The probability of each undecided prefix, given this many tokens of the output."""
        reach = np.concatenate([np.zeros(length), [1.0], np.cumprod(self._followed[length:])])
        weights: Floats = self._masses * reach[self._forks_at]
        return weights

    def _run(self, groups: Sequence[Samples]) -> Generator[Sequence[Branch], None, list[list[float]]]:
        before = self._tree.spent
        yield from sample(self._tree, groups)
        self._sample_tokens += self._tree.spent - before
        scores = [self._grading.scores(group.ended) for group in groups]
        for group, own in zip(groups, scores, strict=True):
            self._samples += len(own)
            for one, score in zip(group.ended, own, strict=True):
                self._fork_scores.setdefault(one.fork, []).append(score)
        return scores

    def _chance(self, length: int, scores: list[float]) -> Chance:
        return self._grading.chance(float(self._right[length]), float(self._undecided[length]), scores)

    def _fork_chance(self, fork: Fork, scores: list[float]) -> Chance:
        right, undecided, total = self._by_fork[fork].tolist()
        return self._grading.chance(right / total, undecided / total, scores)


class _SingleChange:
    """A Bayesian fit of a chance that has one level before some token, and another level from that token on."""

    def __init__(self, at_least: Floats, undecided: Floats, followed: Floats) -> None:
        at_most = at_least + undecided
        self._undecided = undecided
        # A sample comes from the undecided mass alone. This is its chance of being right: [length, level].
        of_sample = (_LEVELS - at_least[:, None]) / np.maximum(undecided, _ROUNDING)[:, None]
        self._of_sample = np.clip(of_sample, _OUTLIERS, 1 - _OUTLIERS)
        self._log_likelihood = np.zeros_like(of_sample)

        # A token of probability p moves the chance by at most 1 - p. These bound the fall at each token.
        self._least_fall = at_least[:-1] - at_most[1:]
        self._most_fall = np.minimum(at_most[:-1] - at_least[1:], 1 - followed)
        self._may_be_largest = self._most_fall >= max(self._least_fall.max() - _ROUNDING, _ROUNDING)

        fits = abs(np.clip(_LEVELS, at_least[:, None], at_most[:, None]) - _LEVELS) <= _LEVEL_SLACK  # [length, level]
        fall = _LEVELS[:, None] - _LEVELS  # [before, after]
        allowed = fits[:-1, :, None] & fits[1:, None, :] & (abs(fall) <= 1 - followed[:, None, None] + _ROUNDING)
        allowed &= (fall <= 0) | self._may_be_largest[:, None, None]
        # A fit cannot name the largest fall if it leaves a larger one between its second level and the output's grade.
        allowed &= _LEVELS - at_most[-1] <= np.maximum(fall, 0) + _LEVEL_SLACK
        # The prior favours large changes, because samples cannot locate a small one: [token, before, after].
        self._log_prior = np.where(allowed, np.log(_LEVEL_SLACK + abs(fall)), _RULED_OUT)
        self._is_fall = fall > 0

    def observe(self, length: int, scores: Sequence[float]) -> None:
        right = math.fsum(scores)
        chance = self._of_sample[length]
        self._log_likelihood[length] += right * np.log(chance) + (len(scores) - right) * np.log1p(-chance)

    def turning_point(self) -> tuple[int | None, float | None]:
        """The length just after the largest fall, and the probability that it is that length."""
        has_fallen = self._least_fall.max() > _ROUNDING
        candidates = np.flatnonzero(self._may_be_largest)
        if has_fallen and self._most_fall[candidates].max() <= self._least_fall.max() + _ROUNDING:
            return int(self._least_fall.argmax()) + 1, 1.0
        if has_fallen and len(candidates) == 1:
            return int(candidates[0]) + 1, 1.0
        falls = self._posterior()[:, self._is_fall].sum(axis=1)[candidates]
        if not has_fallen and falls.sum() < _HAS_FALLEN:
            return None, None
        return int(candidates[falls.argmax()]) + 1, min(float(falls.max()), 1.0)

    def most_informative(self) -> int | None:
        """The length at which a sample says most about the fit for each token that it costs, if any says anything."""
        posterior = self._posterior()
        nothing = np.zeros((1, len(_LEVELS)))
        before = np.concatenate([np.cumsum(posterior.sum(axis=2)[::-1], axis=0)[::-1], nothing])
        after = np.concatenate([nothing, np.cumsum(posterior.sum(axis=1), axis=0)])
        levels = before + after  # [length, level]
        expected = (levels * self._of_sample).sum(axis=1)
        information = _entropy(expected) - (levels * _entropy(self._of_sample)).sum(axis=1)
        information[self._undecided <= _ROUNDING] = 0
        tokens = np.arange(len(levels), 0, -1) + len(levels) / 2  # A sample may run on beyond the output's length.
        return int((information / tokens).argmax()) if information.max() > _ROUNDING else None

    def _posterior(self) -> Floats:
        before = np.cumsum(self._log_likelihood, axis=0)
        after = before[-1] - before
        log_posterior = self._log_prior + before[:-1, :, None] + after[:-1, None, :]
        posterior: Floats = np.exp(log_posterior - log_posterior.max())
        posterior /= posterior.sum()
        return posterior


def _entropy(chance: Floats) -> Floats:
    entropy: Floats = -chance * np.log(chance) - (1 - chance) * np.log1p(-chance)
    return entropy
