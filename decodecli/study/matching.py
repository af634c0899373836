"""`--match`: solves for the setting at which each sampler reaches a given entropy, so that they compare fairly.

The entropy depends on the text that the sampler itself writes, so it can only be measured by sampling. A bisection on
a few outputs finds the region, and stochastic approximation (Robbins and Monro, 1951) on fresh ones finds the value.
"""

import math
import random
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from decodecli.errors import DecodeError, InputError, RunError, log
from decodecli.models.arrays import Floats
from decodecli.profiles import values
from decodecli.profiles.catalog import key_schema
from decodecli.profiles.files import Setting
from decodecli.profiles.profile import Profile, build
from decodecli.prompts.prompt import Prompt
from decodecli.records.identity import is_url, needs_local_model
from decodecli.records.output import Output
from decodecli.study.names import find_cell, without_key

TOLERANCE = 0.1  # A note says if a match may be further than this from its target, in nats.

_FLAG = "--match"
_BISECTION_OUTPUTS = 16
_ROUNDS = (32, 32, 64, 64, 64, 128, 128)  # The outputs in each round after the bisection.
_WANTED_ERROR = 0.03  # The rounds end early at this standard error, in nats.
_NEAR = 0.15  # Rounds whose settings differ by more nats than this are not averaged.
_NARROW_BRACKET = 0.7  # The bisection ends once its ends differ by fewer nats than this.
_MOST_BISECTIONS = 8
# These filters reweight the distribution rather than truncate it.
_NOT_TRUNCATION = ("temperature", "smoothing_factor", "dynatemp_high", "xtc_probability", "adaptive_target")

Generate = Callable[[list[Prompt], Sequence[Profile]], Iterable[Output]]
Solution = dict[str, list[float]]  # For each cell's name, its key's value at each target.


class _Trial(NamedTuple):
    """A request for outputs at one value. Trials with the same `draws` share their prompts and random numbers."""

    value: float
    draws: range


class _Scale(NamedTuple):
    """Maps a position on the real line to a key's value, such that the entropy is roughly linear in the position."""

    low: float
    high: float
    value: Callable[[float], float]
    is_whole: bool = False  # The key takes only whole numbers.

    def exact(self, position: float) -> float:
        """The position of the value that is really used."""
        return math.log(self.value(position)) if self.is_whole else position


@dataclass(frozen=True)
class _Target:
    cell: Profile
    key: str
    entropy: float


# A search yields trials, is sent the summed entropy and the token count of each draw, [draw, 2], and returns a value.
_Search = Generator[_Trial, Floats, float]


class Matching:
    def __init__(self, typed: str, cells: Sequence[Profile], baseline: str | None = None) -> None:
        """Check the value of `--match` against the cells, which needs no model."""
        self._entropies = _parse(typed)
        self._cells = cells
        self._keys = {cell.name: _key_to_solve(cell, cells) for cell in cells if _samples(cell)}
        self._baseline = baseline and (find_cell(baseline, [cell.name for cell in cells]) or baseline)
        if not self._keys:
            raise DecodeError(f"{_FLAG} needs a profile that samples", "add one, such as -p top_p")
        if any(is_url(cell.about.model) for cell in cells if cell.name in self._keys):
            raise needs_local_model(_FLAG)
        if self._baseline in self._keys and len(self._entropies) > 1:
            cause = f"{_FLAG} makes several cells of {baseline}, so it cannot be the baseline"
            raise DecodeError(cause, "name one of them later, in decode report")

    @property
    def plan(self) -> str:
        """A note that says which key is solved for in each cell."""
        plan = f"{_FLAG} solves for " + ", ".join(f"{key} in {name}" for name, key in self._keys.items())
        others = [cell.name for cell in self._cells if cell.name not in self._keys]
        return plan + (f"; it cannot change {', '.join(others)}, where nothing is sampled" if others else "")

    def solve(self, prompts: Iterable[Prompt], generate: Generate) -> Solution:
        """The draws' seeds come from the cells' seed but differ from it, so a sweep's own entropy checks the match."""
        log.warning("%s", self.plan)
        cells = [cell for cell in self._cells if cell.name in self._keys]
        targets = [_Target(cell, self._keys[cell.name], entropy) for cell in cells for entropy in self._entropies]
        found = _run(targets, _draws(prompts, cells[0].common.seed or 0), generate)
        solution: Solution = {cell.name: [] for cell in cells}
        for target, value in zip(targets, found, strict=True):
            if value not in solution[target.cell.name]:  # Two targets may give the same whole number.
                solution[target.cell.name].append(value)
        return solution

    def unsolved(self) -> list[Profile]:
        """A cell for each that `cells` will give, named after its target, for counting the work."""
        return [
            replace(cell, name=cell.name + suffix)
            for cell in self._cells
            for suffix in ([f" at entropy {one:g}" for one in self._entropies] if cell.name in self._keys else [""])
        ]

    def cells(self, solution: Solution) -> list[Profile]:
        return [matched for cell in self._cells for matched in self._matched(cell, solution)]

    def baseline(self, solution: Solution) -> str | None:
        """The baseline's name once its cell has been matched."""
        cell = next((cell for cell in self._cells if cell.name == self._baseline), None)
        return self._matched(cell, solution)[0].name if cell else self._baseline

    def _matched(self, cell: Profile, solution: Solution) -> list[Profile]:
        if cell.name not in solution or cell.name not in self._keys:
            return [cell]
        return [_with_value(cell, self._keys[cell.name], value) for value in solution[cell.name]]


def _parse(typed: str) -> list[float]:
    metric, _, listed = typed.partition("=")
    try:
        entropies = [float(text) for text in listed.split(",")]
    except ValueError:
        entropies = []
    if metric.strip() != "entropy" or not entropies or not all(0 < entropy < math.inf for entropy in entropies):
        raise DecodeError(f"{_FLAG} {typed}: expected entropy=NATS above 0, such as entropy=2.0 or entropy=1,2,3")
    return list(dict.fromkeys(entropies))


def _samples(cell: Profile) -> bool:
    return cell.strategy.samples and not any(stage.leaves_one_token for stage in cell.stages)


def _key_to_solve(cell: Profile, cells: Sequence[Profile]) -> str:
    """The cell's one truncation key, or else its temperature. A key that a grid sweeps keeps its values."""
    filters = [stage.key for stage in cell.stages if stage.sampling and stage.active and not stage.keys_only]
    truncating = [key for key in (*filters, "mirostat_tau") if key in cell.settings and key not in _NOT_TRUNCATION]
    truncating = [key for key in truncating if values.number_type(key)]
    temperatures = [key for key in ("temperature", "second_temperature") if key in cell.settings]
    for key in (*(truncating if len(truncating) == 1 else ()), *temperatures):
        if [without_key(other.name, key) for other in cells].count(without_key(cell.name, key)) == 1:
            return key
    raise DecodeError(f"{_FLAG} has no key left to solve for in {cell.name}", "take the temperature out of the grid")


def _with_value(cell: Profile, key: str, value: float) -> Profile:
    return build(f"{without_key(cell.name, key)},{key}={value}", cell.given | {key: Setting(value, _FLAG)})


def _scale(key: str) -> _Scale:
    """A share is searched by its logit, and any other key by its logarithm. Values are rounded, to read well."""
    schema = key_schema(key)
    limits = schema.get("anyOf", [schema])[0]
    least = limits.get("minimum", limits.get("exclusiveMinimum", 0))
    most = limits.get("maximum", limits.get("exclusiveMaximum", math.inf))
    if values.number_type(key) is int:
        return _Scale(math.log(max(least, 1)), math.log(min(most, 1e6)), lambda at: round(math.exp(at)), is_whole=True)
    if most <= 1:
        return _Scale(-14, 10, lambda at: most * _share(at))
    return _Scale(math.log(max(least, 0.02)), math.log(min(most, 50)), lambda at: _rounded(math.exp(at)))


def _share(logit: float) -> float:
    smaller = _rounded(1 / (1 + math.exp(abs(logit))))
    return smaller if logit < 0 else round(1 - smaller, 12)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _draws(prompts: Iterable[Prompt], seed: int) -> list[Prompt]:
    """A prompt and a seed for every output that a search may ask for. Prompts repeat only once all have been used."""
    chance = random.Random(seed)
    usable = [prompt for prompt in prompts if not prompt.error]
    if not usable:
        raise InputError(f"{_FLAG} has no prompt to measure the entropy on")
    chance.shuffle(usable)
    return [
        replace(usable[at % len(usable)], id=str(at), row=at + 1, done=frozenset(), seed=chance.getrandbits(32))
        for at in range(_BISECTION_OUTPUTS + sum(_ROUNDS))
    ]


def _run(targets: Sequence[_Target], draws: Sequence[Prompt], generate: Generate) -> list[float]:
    """Run the searches side by side, so that their trials share batches and prefills."""
    searches = [_search(target) for target in targets]
    waiting = {at: next(search) for at, search in enumerate(searches)}
    measured: dict[tuple[str, range], Floats] = {}  # One cell's bisections start alike for all targets.
    found = {}
    while waiting:
        # A search that is ahead waits for the others, so that each round's prompts are prefilled once.
        own = min((trial.draws for trial in waiting.values()), key=lambda one: one.start)
        cells = {at: _trial_cell(targets[at], trial.value) for at, trial in waiting.items() if trial.draws == own}
        new = {cell.name: cell for cell in cells.values() if (cell.name, own) not in measured}
        measured |= {(name, own): np.zeros((len(own), 2)) for name in new}
        for output in generate([draws[at] for at in own], list(new.values())) if new else ():
            entropies = [token.final_entropy for token in output.tokens if token.final_entropy is not None]
            if not output.error:
                measured[output.profile, own][int(output.id) - own.start] += sum(entropies), len(entropies)
            elif output.failure and output.failure.kind not in ("input", "context_length"):
                raise RunError(f"{_FLAG}: {output.profile}: {output.failure.describe(with_place=False)}")
        for at, cell in cells.items():
            if not measured[cell.name, own][:, 1].any():
                raise RunError(f"{_FLAG}: {cell.name} drew no token", f"run without {_FLAG} to see why")
            try:
                waiting[at] = searches[at].send(measured[cell.name, own])
            except StopIteration as finished:
                found[at] = finished.value
                del waiting[at]
    return [found[at] for at in range(len(targets))]


def _trial_cell(target: _Target, value: float) -> Profile:
    """The cell at this value, with each draw's own seed. Independent samples are cut to one, which costs less."""
    cell = _with_value(target.cell, target.key, value)
    is_independent = not cell.strategy.ranks_outputs and not cell.selection.select
    dropped = ("seed", "num_return_sequences") if is_independent else ("seed",)
    return build(cell.name, {key: setting for key, setting in cell.given.items() if key not in dropped})


def _mean(sums: Floats) -> float:
    return float(sums[:, 0].sum() / sums[:, 1].sum())


def _search(target: _Target) -> _Search:
    scale = _scale(target.key)
    position, slope = yield from _bisect(target, scale)
    rounds: list[tuple[float, Floats]] = []  # Each round's position and sums.
    start = _BISECTION_OUTPUTS
    for size in _ROUNDS:
        rounds.append((scale.exact(position), (yield _Trial(scale.value(position), range(start, start + size)))))
        start += size
        # The slope is rough, so only the rounds near the latest one are used. Each is moved along the slope to 0.
        near = [(at, sums) for at, sums in rounds if abs(slope * (at - rounds[-1][0])) <= _NEAR]
        shifted = np.concatenate([sums - np.outer(sums[:, 1], [slope * at, 0]) for at, sums in near])
        position = min(max((target.entropy - _mean(shifted)) / slope, scale.low), scale.high)
        error = float(np.linalg.norm(shifted[:, 0] - _mean(shifted) * shifted[:, 1]) / shifted[:, 1].sum())
        if error <= _WANTED_ERROR and len(near) > 1:
            break

    value = scale.value(position)
    expected = _mean(shifted) + slope * scale.exact(position)
    measured = _mean(np.concatenate([sums for _, sums in near]))
    note = f"{target.cell.name}: {target.key}={value} gives entropy {expected:.2f} ± {2 * error:.2f}"
    if abs(measured - expected) > max(TOLERANCE, 3 * error):
        # The slope does not hold this far, as when the filter is as good as off and the target is still higher.
        note = f"{target.cell.name}: {target.key}={value} may miss {target.entropy:g}; its trials gave {measured:.2f}"
    elif abs(expected - target.entropy) > TOLERANCE:
        note += f", and no value comes closer to {target.entropy:g}"
    elif 2 * error > TOLERANCE:
        note += ", which is rough, since the outputs vary so much"
    log.warning("%s", note)
    return value


def _bisect(target: _Target, scale: _Scale) -> Generator[_Trial, Floats, tuple[float, float]]:
    """A position near the target, and the slope there in nats. All trials use the same random numbers."""
    draws = range(_BISECTION_OUTPUTS)
    ends = []  # The entropy and the position of each end of the bracket.
    for position in (scale.low, scale.high):
        ends.append((_mean((yield _Trial(scale.value(position), draws))), position))
    below, above = sorted(ends)
    if not below[0] < target.entropy < above[0]:
        reach = f"{target.key} gives about {below[0]:.2f} to {above[0]:.2f}"
        fixes = "choose a target in that range", "" if "temperature" in target.key else "change its temperature"
        raise DecodeError(f"{_FLAG}: {target.cell.name} cannot reach entropy {target.entropy:g}; {reach}", *fixes)

    # The slope is taken from the last wide bracket, because noise would swamp the difference in a narrow one.
    narrow = min(_NARROW_BRACKET, target.entropy, (above[0] - below[0]) / 4)
    for _ in range(_MOST_BISECTIONS):
        slope = (above[0] - below[0]) / (above[1] - below[1])
        middle = (below[1] + above[1]) / 2
        entropy = _mean((yield _Trial(scale.value(middle), draws)))
        below, above = ((entropy, middle), above) if entropy < target.entropy else (below, (entropy, middle))
        if above[0] - below[0] < narrow:
            break
    return float(np.interp(target.entropy, [below[0], above[0]], [below[1], above[1]])), slope
