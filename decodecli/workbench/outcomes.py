"""The jobs of `Workbench.outcomes`, which finds the likeliest outputs of a profile and the chance of a right one."""

import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from decodecli.decoding.branch import Branch
from decodecli.decoding.detokenize import label, spelled_out
from decodecli.decoding.job import Job, Search
from decodecli.decoding.method import Drafter, Method
from decodecli.decoding.options import Options
from decodecli.decoding.outcome_sampling import Grading, Samples, sample
from decodecli.decoding.outcome_tree import WIDTH, OutcomeTree, Prefix
from decodecli.decoding.rules import Rules
from decodecli.decoding.selection import Selection
from decodecli.decoding.stage import Stage
from decodecli.decoding.strategy import Strategy
from decodecli.decoding.thinking import split_output
from decodecli.decoding.turning_point import find_turning_point
from decodecli.engine.budget import Budget
from decodecli.errors import DecodeError, InputError, Option, StepError
from decodecli.profiles import catalog
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt, Truncation, to_prompt
from decodecli.records.outcomes import AnswerChance, Judge, Outcome, Outcomes, StepChance, TokenAlternative, Verdict
from decodecli.records.output import Output, with_note
from decodecli.records.thinking import DEFAULT_TAGS
from decodecli.workbench.call import Submission
from decodecli.workbench.encoding import join_notes
from decodecli.workbench.explaining import runtime_differences
from decodecli.workbench.plan import Plan
from decodecli.workbench.recording import empty_record, finished_record, refused_record
from decodecli.workbench.replay import Replay
from decodecli.workbench.request import Request

# With a rule, these shares of the budget go to deciding prefixes and to listing outputs. Sampling gets the rest, unless
# the search goes on because it still pays.
_DECIDING_SHARE = 0.04
_LISTING_SHARE = 0.06

_Result = Generator[Sequence[Branch], None, Outcomes]


@dataclass(frozen=True)
class Question:
    """The arguments of `Workbench.outcomes` that apply to every prompt."""

    top: int
    budget: int
    judge: Judge | None


def checked_reference(reference: str | Sequence[str], question: Question) -> str | list[str]:
    if question.judge is None:
        raise DecodeError("a reference would be ignored without a rule", Option("add {}", "grade", "contains"))
    prompt = to_prompt({"prompt": "", "reference": reference}, 1)
    prompt.check()
    if not prompt.reference or not question.judge.can_score(prompt.reference):
        raise InputError("the reference is empty")
    return prompt.reference


def check_defined(profile: Profile) -> None:
    """Raise `DecodeError` unless an output's probability is the product of its tokens' probabilities."""
    strategy = profile.strategy
    if profile.selection.select:
        cause, fix, key = "select picks among several samples", "set select to null", "select"
    elif not _samples_each_token(strategy) and strategy.key != "greedy":
        how = "compares several hypotheses" if not strategy.follows_one_path else "chooses tokens in its own way"
        cause, fix, key = f"strategy {strategy.key} {how}", "use a profile such as sample or top_p", "strategy"
    elif stage := next((stage for stage in profile.active_stages if stage.by_chance or _backtracks(stage)), None):
        how = "removes tokens at random" if stage.by_chance else "backtracks"
        cause, fix, key = f"{stage.name} {how}", "remove it", stage.name
    else:
        return
    reason = f"{cause}, so an output's probability is not the product of its tokens' probabilities"
    raise DecodeError(reason, fix, key=key).at(f"profile {profile.name}")


def _samples_each_token(strategy: Strategy) -> bool:
    """Arithmetic sampling makes its outputs depend on each other, but each alone is an ordinary sample."""
    known = catalog.all_strategies()
    return type(strategy).search in (known["sample"].search, known["arithmetic"].search)


def _backtracks(stage: Stage) -> bool:
    if not isinstance(stage, Method) or isinstance(stage, Drafter):
        return False
    return stage.needs_one_path or type(stage).settled is not Method.settled


def as_sampled(record: Output) -> Output:
    """A saved output with settings that sample. Under greedy or beam search, a chance would always be 0 or 1."""
    of_several = {"num_return_sequences", *Selection.model_fields}
    settings = {key: value for key, value in record.settings.items() if key not in of_several}
    known = catalog.all_strategies()
    strategy = known.get(str(settings.get("strategy")))
    if strategy is None or _samples_each_token(strategy.model_construct()):
        return replace(record, settings=settings, notes=[])
    unwanted = strategy.model_fields.keys() | (set(catalog.known_keys()) - catalog.keys_taken(known["sample"]()))
    settings = {key: value for key, value in settings.items() if key not in unwanted} | {"strategy": "sample"}
    note = f"the record's strategy is {strategy.key}, so the chances are those of sampling with its other settings"
    return replace(record, settings=settings, notes=[note])


class PromptRequest(Request):
    rows = WIDTH


def prompt_submission(
    plan: Plan, prompt: Prompt, truncate: Truncation | None, question: Question, memory: Budget
) -> Submission[Outcomes]:
    seed = plan.profile.common.seed
    seed = secrets.randbits(32) if seed is None and question.judge else seed
    request = PromptRequest(plan, prompt.for_template(plan.profile.about.template), seed, truncate)
    try:
        rules = request.prepare(memory)
        request.notes += join_notes("the prefix", request.prefix, rules.detokenizer)
        if request.plan.profile.strategy.key == "greedy":
            request.plan = replace(request.plan, stages=[*request.plan.stages, _OnlyTheBest()])
        # A prefix that the budget cannot pay for is left to the search, which stops in it and still gives bounds.
        fits = len(rules.prefix) * len(rules.prefills) <= question.budget
        return _Listing(request, rules, question, rules.prefix if fits else ()).submission()
    except DecodeError as error:
        return _refused(request, question, error)


def record_submission(replay: Replay, question: Question) -> Submission[Outcomes]:
    check_defined(replay.plan.profile)
    replay.seed = secrets.randbits(32) if replay.seed is None else replay.seed
    replay.notes += replay.record.notes
    if changes := runtime_differences(replay.record.runtime, replay.plan.model.runtime):
        replay.notes.append(f"the chances may differ from those of the record's own run: {'; '.join(changes)}")
    # A token that was rolled back from forced text binds only the outputs that keep that text.
    rollbacks = tuple(one for one in replay.rules.rollbacks if one.of != "force")
    rules = replace(replay.rules, rollbacks=rollbacks, seed=replay.seed)
    try:
        if not replay.record.tokens:
            raise InputError("the record has no tokens")
        if (needed := len(replay.tokens) * len(rules.prefills)) > question.budget:
            cause = f"following the output takes {needed:,} tokens, but the budget is {question.budget:,}"
            raise DecodeError(cause, Option("raise {}", "budget"))
        return _Following(replay, rules, question, replay.tokens).submission()
    except DecodeError as error:
        return _refused(replay, question, error)


def ending_submission(replay: Replay, step: int, question: Question) -> Submission[Outcomes]:
    """The record's tokens before `step` are forced, so that each has a probability of 1."""
    check_defined(replay.plan.profile)
    replay.notes += replay.record.notes
    kept = replay.tokens_before(step)
    rollbacks = tuple(one for one in replay.rules.rollbacks if one.of != "force" or one.position < len(kept))
    rules = replace(replay.rules_keeping(step - 1), forced_positions=frozenset(range(len(kept))), rollbacks=rollbacks)
    question = replace(question, budget=question.budget + len(kept) * len(rules.prefills))
    return _Listing(replay, rules, question, kept).submission()


def _refused(request: Request, question: Question, error: DecodeError) -> Submission[Outcomes]:
    return Submission(request, [], [Outcomes(record=refused_record(request, error), budget=question.budget)].copy)


class _OnlyTheBest(Stage):
    """Greedy decoding as a distribution, in which one token has all the probability."""

    key = "greedy"

    def apply(self, options: Options, branch: Branch) -> Options:
        return options.top(1)


class _OutcomeSearch:
    """Stands in for the profile's strategy in a job. A subclass's `explore` is the search itself."""

    samples = False
    follows_one_path = False
    hidden_layers = frozenset[int]()

    def __init__(self, request: Request, rules: Rules, question: Question, followed: tuple[int, ...]) -> None:
        """The tree starts along the `followed` tokens, which run in chunks."""
        self.followed = followed
        self.request = request
        self.rules = rules
        self.question = question
        self._result: Outcomes | None = None
        self._verdicts: dict[Hashable, Verdict] = {}
        judge = question.judge
        self.is_scored = judge is not None and judge.can_score(request.prompt.reference)
        if judge and not self.is_scored and (isinstance(request, Replay) or not judge.extracts_answers):
            raise InputError(f"the rule {judge.name} needs a reference", Option("give one with {}", "reference"))

    def rows(self, outputs: int) -> int:
        return WIDTH

    def top_tokens_needed(self, rules: Rules) -> float:
        return math.inf

    def search(self, job: Job, root: Branch) -> Search:
        judge = self.question.judge
        stays_right = self._early_verdict(judge) if judge else _never
        grading = Grading(judge, lambda branches: self._grade(judge, job, branches)) if judge else None
        tree = OutcomeTree(job, self.question.budget, stays_right)
        yield from tree.follow(self.followed)
        self._result = yield from self.explore(tree, grading)
        return []

    def explore(self, tree: OutcomeTree, grading: Grading | None) -> _Result:
        raise NotImplementedError

    def submission(self) -> Submission[Outcomes]:
        job = Job(self.rules, self, self.request.plan.stages, expected_tokens=self.followed[:-1])

        def results() -> list[Outcomes]:
            if self._result:
                return [self._result]
            full = StepError("the prompt fills the model's window", "shorten it", kind="context_length")
            error = job.error if isinstance(job.error, DecodeError) else full
            return list(_refused(self.request, self.question, error).results())

        return Submission(self.request, [job], results)

    def summary(self, tree: OutcomeTree, grading: Grading | None) -> Outcomes:
        """The outputs that were found."""
        reach = np.cumprod([1.0, *tree.followed]).tolist()  # The probability of the first n followed tokens.
        spellings: dict[Hashable, list[tuple[float, Prefix]]] = defaultdict(list)
        for prefix in tree.finished:
            if probability := prefix.mass * reach[prefix.fork.length]:
                spellings[prefix.branch.text, prefix.branch.finish_reason].append((probability, prefix))
        totals = {key: math.fsum(probability for probability, _ in own) for key, own in spellings.items()}
        top = sorted(totals, key=lambda key: -totals[key])[: self.question.top]
        likeliest = [max(spellings[key], key=lambda pair: pair[0])[1] for key in top]
        verdicts = grading.verdicts(likeliest) if grading else [Verdict(None)] * len(top)
        outcomes = []
        for index, (key, prefix, (score, answer)) in enumerate(zip(top, likeliest, verdicts, strict=True)):
            output = self._record(tree.job, prefix.branch, index)
            probability = min(totals[key], 1.0)
            outcomes.append(
                Outcome(output.text, output.finish_reason, probability, len(spellings[key]), answer, score, output)
            )
        record = empty_record(self.request, 0)
        return Outcomes(
            record=replace(record, notes=list(dict.fromkeys([*record.notes, *self._notes(outcomes)]))),
            budget=tree.budget,
            tokens_run=tree.spent,
            outcomes=outcomes,
            covered=min(math.fsum(totals.values()), 1.0),
            unexplored_best=max((one.best * reach[one.fork.length] for one in tree.frontier), default=0.0),
            grade=grading.judge.name if grading else None,
        )

    def _notes(self, outcomes: Sequence[Outcome]) -> Iterator[str]:
        """The notes that hold for every output, such as one about the prompt or a constraint."""
        if not outcomes and not isinstance(self.request, Replay):
            yield f"the budget of {self.question.budget:,} finished no output; raise it, or lower max_new_tokens"
        if any(outcome.finish_reason == "error" for outcome in outcomes):
            yield "an outcome that ends in error is a text after which the stages leave no token"
        for note in outcomes[0].output.notes if outcomes else ():
            if all(note in outcome.output.notes for outcome in outcomes):
                yield note

    def _record(self, job: Job, branch: Branch, index: int = 0) -> Output:
        """The record of an outcome. Its tokens count as given, since no seed chose them."""
        record = finished_record(self.request, job, branch, index)
        return replace(record, extra=record.extra | {"given_tokens": branch.length})

    def _grade(self, judge: Judge, job: Job, branches: Sequence[Branch]) -> list[Verdict]:
        if not judge.reads_text_only:
            return judge.verdicts(self._record(job, branch).to_dict() for branch in branches)
        prompt = self.request.prompt
        shared = {"id": prompt.id, "reference": prompt.reference, "fields": prompt.fields}
        own = [_text_fields(branch) for branch in branches]
        new = {tuple(fields.values()): fields for fields in own if tuple(fields.values()) not in self._verdicts}
        self._verdicts |= zip(new, judge.verdicts(shared | fields for fields in new.values()), strict=True)
        return [self._verdicts[tuple(fields.values())] for fields in own]

    def _early_verdict(self, judge: Judge) -> Callable[[Branch], bool]:
        """A test of whether every output that starts with a branch is right."""
        # A stage that is not a sampling filter may leave no token later on, and an output that fails is wrong.
        if not judge.decides_early or not all(stage.sampling for stage in self.request.plan.stages):
            return _never
        if _may_think(self.rules):  # A later thought would turn the answer so far into part of that thought.
            return _never

        def stays_right(branch: Branch) -> bool:
            if branch.finish_reason or branch.thought.has_thought:
                return False
            text = "".join(step.decoded.piece for step in branch.lineage())
            final = len(text) - (branch.scan.undecided if branch.scan else 0)  # A stop string may yet cut the rest.
            return judge.stays_right(text[:final], self.request.prompt.reference)

        return stays_right


class _Listing(_OutcomeSearch):
    def explore(self, tree: OutcomeTree, grading: Grading | None) -> _Result:
        if grading is None:
            yield from tree.list_outputs(self.question.top, tree.left)
            return self.summary(tree, None)

        # The estimate is unbiased if the first sample is sure to fit, so its tokens are set aside.
        reserve = min(max((tree.cost_to_finish(one.branch) for one in tree.undecided), default=0), tree.left // 2)
        yield from tree.narrow(tree.spent + int(_DECIDING_SHARE * tree.budget), reserve)
        for_listing = min(int(_LISTING_SHARE * tree.budget), tree.left - reserve) if tree.undecided else tree.left
        yield from tree.list_outputs(self.question.top, for_listing)
        undecided = tree.undecided
        samples = Samples(undecided, np.array([prefix.mass for prefix in undecided]), tree.left)
        yield from sample(tree, [samples])
        return self._with_chances(self.summary(tree, grading), tree, grading, samples.ended)

    def _with_chances(self, result: Outcomes, tree: OutcomeTree, grading: Grading, samples: list[Prefix]) -> Outcomes:
        decided = tree.finished + [prefix for prefix in tree.frontier if prefix.is_right]
        found = list(zip((prefix.mass for prefix in decided), grading.verdicts(decided), strict=True))
        sampled = grading.verdicts(samples)
        undecided = math.fsum(prefix.mass for prefix in tree.undecided)
        if undecided and not samples:
            note = "the budget finished no sample, so each probability is only the middle of its certain bounds"
            result = replace(result, record=with_note(result.record, note))

        if self.is_scored:
            right = math.fsum(mass * (verdict.score or 0) for mass, verdict in found)
            result = replace(result, correct=grading.chance(right, undecided, [one.score or 0 for one in sampled]))
        if not grading.judge.extracts_answers:
            return result
        masses: dict[str | None, list[float]] = {verdict.answer: [] for verdict in sampled}
        for mass, verdict in found:
            masses.setdefault(verdict.answer, []).append(mass)
        answers = []
        for answer, own in masses.items():
            chance = grading.chance(math.fsum(own), undecided, [float(one.answer == answer) for one in sampled])
            answers.append(AnswerChance(**vars(chance), answer=answer))
        return replace(result, answers=sorted(answers, key=lambda one: -one.probability))


class _Following(_OutcomeSearch):
    request: Replay

    def explore(self, tree: OutcomeTree, grading: Grading | None) -> _Result:
        assert grading is not None
        replay = self.request
        turning = yield from find_turning_point(tree, grading, replay.offset)

        result = self.summary(tree, grading)
        steps = [StepChance(**vars(one), step=length - replay.offset) for length, one in turning.chances.items()]
        record = replace(replay.record, settings=result.record.settings, seed=replay.seed, notes=result.notes)
        if (correct := turning.chances.get(replay.offset)) is None:
            record = with_note(record, "the budget is too small to measure the chance at every step that matters")
        codec = self.rules.vocabulary.codec
        return replace(
            result,
            record=replace(record, error=None, failure=None),
            correct=correct,
            steps=steps,
            turning_point=None if turning.length is None else turning.length - replay.offset,
            turning_point_confidence=turning.confidence,
            alternatives=[
                TokenAlternative(**vars(chance), id=token, text=label(codec, token), token_probability=probability)
                for token, (probability, chance) in turning.alternatives.items()
            ],
        )


def _never(branch: Branch) -> bool:
    return False


def _may_think(rules: Rules) -> bool:
    """Whether the model is one that thinks: its opening tag is a token, is in the prompt, or was set by the profile."""
    tags = rules.first_scan.tags
    if not tags:
        return False
    codec = rules.vocabulary.codec
    is_a_token = [label(codec, token) for token in codec.encode(tags[0])] == [tags[0]]
    return is_a_token or tags != DEFAULT_TAGS or rules.think_first or tags[0] in spelled_out(codec, rules.prompt)


def _text_fields(branch: Branch) -> dict[str, Any]:
    """The fields of an output's record that the built-in rules read. A whole record takes far longer to build."""
    pieces = branch.pieces()
    text = "".join(pieces)
    thinking = split_output(branch, pieces) if branch.thought.has_thought else {}
    return {
        "text": text,
        "finish_reason": branch.finish_reason,
        "after_thinking": thinking.get("after_thinking", text),
        "thinking_finished": thinking.get("thinking_finished", True),
    }
