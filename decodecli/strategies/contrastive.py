"""Contrastive search: Su et al. (2022), "A Contrastive Framework for Neural Text Generation"."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from decodecli.decoding.detokenize import label
from decodecli.decoding.strategy import MAX_BEAMS
from decodecli.errors import DecodeError
from decodecli.models.arrays import Floats
from decodecli.models.runners.contract import ModelShape
from decodecli.models.vocabulary import Vocabulary
from decodecli.plugin import Branch, Column, Job, Options, Search, Stage, Strategy
from decodecli.stages.top_k import TopK

_SHOWN_CONTEXT = 4  # In tokens.


class Contrastive(Strategy):
    """Among the k likeliest tokens, trade probability against similarity to the text so far."""

    key = "contrastive"
    record_columns: ClassVar = {
        "confidence": Column("conf.", "the candidate's probability"),
        "degeneration_penalty": Column("penalty", "largest cosine similarity to an earlier token"),
        "contrastive_score": Column("score", "(1 - alpha) * conf. - alpha * penalty"),
        **dict.fromkeys(("resembles", "resembles_text", "resembles_context"), Column(None)),
    }

    top_k: int = Field(4, ge=1, le=MAX_BEAMS, description="The number of candidates that contrastive search weighs.")
    penalty_alpha: float = Field(0.6, ge=0, le=1, description="The weight of the degeneration penalty; 0 is greedy.")
    hidden_layer: int = Field(
        -1, description="Which of transformers' `hidden_states` to compare: -1 is the last, 0 the embeddings."
    )

    def rows(self, outputs: int) -> int:
        return self.top_k

    @property
    def keeps_its_choices(self) -> bool:
        return True

    @property
    def hidden_layers(self) -> frozenset[int]:
        return frozenset([self.hidden_layer])

    def pipeline(self, stages: Sequence[Stage], vocabulary: Vocabulary, shape: ModelShape) -> list[Stage]:
        if not -shape.layers - 1 <= self.hidden_layer <= shape.layers:
            raise DecodeError(
                f"hidden_layer is {self.hidden_layer}, but this model has {-shape.layers - 1} to {shape.layers}",
                key="hidden_layer",
            )
        return [*stages, _Candidates(top_k=self.top_k)]

    def search(self, job: Job, root: Branch) -> Search:
        yield [root]
        branch = root
        context = self._directions(root)  # [positions, width]
        while not branch.finish_reason:
            options = job.options(branch)
            candidates = [job.extend(branch, token, options) for token in options.head(self.top_k)]
            yield candidates

            directions = np.concatenate([self._directions(candidate) for candidate in candidates])  # [k, width]
            cosines = np.vecdot(directions[:, None], context)  # [k, positions]
            for candidate, row in zip(candidates, cosines, strict=True):
                confidence = math.exp(options.value(candidate.choice.token))
                penalty = float(row.max())
                if math.isnan(penalty):
                    job.fail(candidate, "the model gave NaN hidden states", kind="model")
                candidate.choice.terms.update(
                    confidence=confidence,
                    degeneration_penalty=penalty,
                    contrastive_score=(1 - self.penalty_alpha) * confidence - self.penalty_alpha * penalty,
                    resembles=int(row.argmax()),
                )
            branch = max(candidates, key=lambda one: (one.choice.terms["contrastive_score"], -one.choice.token))
            for candidate in candidates:
                job.judge(candidate, "kept" if candidate is branch else "pruned")
            context = np.concatenate([context, self._directions(branch)])
        return [branch]

    def explain_candidate(self, candidate: Branch) -> dict[str, str]:
        """Name the earlier token that the candidate is most similar to, with a few tokens before it."""
        ids = candidate.history()[: candidate.choice.terms["resembles"] + 1][-_SHOWN_CONTEXT - 1 :].tolist()
        *context, text = (label(candidate.tokenizer, token) for token in ids)
        return {"resembles_text": text, "resembles_context": "".join(context)}

    def _directions(self, branch: Branch) -> Floats:
        """The hidden states of the branch's newest tokens, scaled to unit length: [tokens, width]"""
        hidden = branch.prediction.hidden[self.hidden_layer]
        with np.errstate(invalid="ignore"):
            directions: Floats = hidden / np.maximum(np.linalg.norm(hidden, axis=-1, keepdims=True), 1e-30)
        return directions


class _Candidates(TopK):
    """Top-k whose values stay log-probabilities under the full softmax, which is what the paper weighs."""

    def apply(self, options: Options, branch: Branch) -> Options:
        head = super().apply(options, branch)
        return head.with_values(head.values.astype(np.float64) - options.log_total)
