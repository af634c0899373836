"""The jobs of `Workbench.score`, which teacher-force a given text and run a profile's stages at each of its tokens."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from decodecli.decoding.detokenize import Detokenizer
from decodecli.decoding.job import Job
from decodecli.decoding.options import ROUNDING
from decodecli.decoding.rules import Rules
from decodecli.decoding.strategy import Ranker
from decodecli.decoding.teacher_forcing import TeacherForcing
from decodecli.decoding.thinking import scoring_notes
from decodecli.engine.budget import Budget
from decodecli.errors import DecodeError, InputError, Option
from decodecli.models.runners.contract import ModelShape
from decodecli.profiles.common import IGNORED_IN_SCORING
from decodecli.prompts.prompt import Prompt, Truncation
from decodecli.records.output import Output, perplexity
from decodecli.workbench.call import Submission
from decodecli.workbench.encoding import Encoded, join_notes, output_detokenizer
from decodecli.workbench.plan import Plan
from decodecli.workbench.recording import job_records, refused_record
from decodecli.workbench.request import Request
from decodecli.workbench.truncation import fit_to_window


class ScoreRequest(Request):
    rolls_back_prefix = False
    writes_output = False
    rows = 1
    ranker = None  # The text to score is the reference, and not the strategy's own.

    def __init__(self, plan: Plan, prompt: Prompt, truncate: Truncation | None, eos: bool, stride: int | None) -> None:
        prompt = prompt.for_template(plan.profile.about.template)
        super().__init__(_without_stops(plan, 0), prompt, plan.profile.common.seed, truncate)
        self._eos = eos
        self._stride = stride
        self._start: tuple[int, ...] = ()  # The forced BOS and the prefix, which come before the scored text.
        self._given: tuple[int, ...] = ()  # The start and then the text.
        if stride and prompt.text and prompt.reference is None and prompt.reference_ids is None:
            self.prompt = replace(prompt, text="", token_ids=None, reference=prompt.text)
            self.notes.append("the input has no reference, so it is itself scored, after the model's first token")

    def submission(self, budget: Budget, *, judge: bool) -> Submission[Output]:
        """With `judge`, each token also records whether the profile's strategy could have chosen it."""
        try:
            rules = self.prepare(budget)
        except DecodeError as error:
            return Submission(self, [], [refused_record(self, error)].copy)
        if judge and isinstance(self.plan.profile.strategy, Ranker):
            judge = False
            self.notes.append("the reference is scored as it is written, and the profile's choices are not used")
        strategy = TeacherForcing(judged_by=self.plan.profile.strategy if judge else None)
        job = Job(rules, strategy, self.plan.stages, expected_tokens=self._given[:-1])
        return Submission(self, [job], partial(self._outputs, job))

    def fit_prompt(self, encoded: Encoded) -> Encoded:
        """Tokenize the text, and leave room for it in the context window."""
        if self.prompt.reference_ids is None:
            encoded = self.rolled_back(encoded)
        self._start = self.forced_start(encoded)
        self._given = self._start + self._text_ids(encoded)
        length = len(self._given)
        self.plan = _without_stops(self.plan, length)
        if self._stride:
            return encoded
        window = self.plan.model.runner.shape.window
        if window is not None and length >= window:
            cause = f"the text has {length} tokens, but the model's window holds {window}"
            slide = Option("score it in overlapping windows with {}", "stride", window // 2)
            raise DecodeError(cause, "shorten it", slide, kind="context_length")
        return fit_to_window(self.plan.model, encoded, self.plan.profile.common, self.truncate, reserve=length)

    def build_rules(self, encoded: Encoded, layers: frozenset[int], scope: Hashable) -> Rules:
        rules = super().build_rules(encoded, layers, scope)
        if len(rules.prefills) > 1 and len(self._given) > rules.room:
            cause = f"the text has {len(self._given)} tokens, but there is room for {rules.room}"
            raise DecodeError(
                cause, "shorten it, since windows cannot slide beside another context", kind="context_length"
            )
        return with_given_tokens(rules, self._given, self._stride)

    def _text_ids(self, encoded: Encoded) -> tuple[int, ...]:
        model = self.plan.model
        if self.prompt.reference_ids is not None:
            model.vocabulary.check("the reference_ids", self.prompt.reference_ids, InputError)
            ids = tuple(self.prompt.reference_ids)
        else:
            text = _reference_of(self.prompt)
            detokenizer = output_detokenizer(model, encoded)
            if encoded.rolled_back is None:
                before = Detokenizer.after(model.tokenizer, detokenizer.context + self._start)
                self.notes += join_notes("the text", text, before)
            else:
                text = detokenizer.advance(encoded.rolled_back)[0] + text
            ids = self.tokenize_output(text, encoded, self._start)
        eos_ids = model.vocabulary.eos_ids
        if self._eos and not set(ids[-1:]) & set(eos_ids):
            ids += eos_ids[:1]
        if not ids:
            raise InputError("the text to score is empty")
        # Ids that come from a record already start with the model's forced BOS.
        repeats_start = not self.prefix and ids[: len(self._start)] == self._start
        return ids[len(self._start) :] if repeats_start else ids

    def _outputs(self, job: Job) -> list[Output]:
        """The record holds only the scored text, so a prefix's tokens are left out of it."""
        [output] = job_records(self, [job])
        output = replace(output, tokens=output.tokens[len(self._start) if self.prefix else 0 :])
        if output.error:
            return [output]
        unforced = [token for token in output.tokens if not token.forced] or output.tokens
        mass = max(token.terms["mass_before"] for token in unforced) * (1 + ROUNDING)
        summary: dict[str, Any] = {
            "given_tokens": len(output.tokens),
            "perplexity": perplexity(output.logprob, len(output.tokens)),
            "smallest_top_k": max(token.rank for token in unforced),
            "smallest_top_p": min((math.floor(mass * 1e6) + 1) / 1e6, 1.0),
        }
        if verdicts := [token.terms["possible"] for token in output.tokens if "possible" in token.terms]:
            summary["possible_share"] = sum(verdicts) / len(verdicts)
        if job.rules.stride:
            summary["stride"] = job.rules.stride
        notes = [*output.notes, *scoring_notes(job.rules, output.extra)]
        return [replace(output, notes=notes, extra=output.extra | summary)]


def check_stride(stride: int, shape: ModelShape) -> None:
    if shape.encoder_decoder:
        cause = "a stride slides a causal model's window, but this is an encoder-decoder"
        raise DecodeError(cause, Option("remove {}", "stride"))
    if shape.window is not None and stride >= shape.window:
        cause = f"a stride of {stride} leaves no overlap in the model's window of {shape.window} tokens"
        raise DecodeError(cause, Option("try {}", "stride", shape.window // 2))


def with_given_tokens(rules: Rules, given: tuple[int, ...], stride: int | None) -> Rules:
    """The stride is dropped for a model with no window, and when other contexts would have to slide too."""
    if stride is None or rules.room == math.inf or len(rules.prefills) > 1:
        return replace(rules, given=given)
    return replace(rules, given=given, stride=stride, room=math.inf)


def _reference_of(prompt: Prompt) -> str:
    if prompt.reference is None:
        raise InputError("there is no text to score", "give the prompt a reference")
    texts = [prompt.reference] if isinstance(prompt.reference, str) else prompt.reference
    if len(texts) != 1:
        raise InputError(f"it has {len(texts)} references, and only one can be scored", "give each a record of its own")
    return texts[0]


def _without_stops(plan: Plan, length: int) -> Plan:
    """The plan without the keys that would start or end the output, and with a limit of at least `length` tokens."""
    common = plan.profile.common
    common = common.model_copy(update=IGNORED_IN_SCORING | {"max_new_tokens": max(length, common.max_new_tokens)})
    return replace(plan, profile=replace(plan.profile, common=common))
