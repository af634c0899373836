"""A branch is one hypothesis: the tokens generated so far, as a linked list that leads back to the prompt."""

import math
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

import numpy as np

from decodecli.decoding.detokenize import Detokenizer, label
from decodecli.decoding.draws import Draws, extend_stream
from decodecli.decoding.options import Options
from decodecli.decoding.rules import Context, Rules
from decodecli.decoding.stops import StopScan
from decodecli.engine.prefix_cache import Node
from decodecli.engine.task import Prediction
from decodecli.errors import Kind
from decodecli.models.arrays import Ints
from decodecli.models.vocabulary import Codec
from decodecli.records.output import FinishReason
from decodecli.records.thinking import Span, ThoughtScan

T = TypeVar("T")


@dataclass(slots=True)
class Choice:
    """A chosen token, with the scores that go into its record. docs/records.md defines them."""

    token: int
    logprob: float
    final_logprob: float
    rank: int
    entropy: float
    kept: int
    forced: bool
    alternatives: list[tuple[int, float]]
    terms: dict[str, Any]
    final_entropy: float | None = None


class Decoded(NamedTuple):
    """The text of a branch's last token, and the state of everything that reads the text, after that token."""

    piece: str
    detokenizer: Detokenizer
    thought: ThoughtScan
    spans: Sequence[Span] = ()  # The runs of thought and of answer that the token made certain.


class JobView(Protocol):
    """The part of a `Job` that a stage may use."""

    rules: Rules
    draws: Draws
    memo: dict[Hashable, Any]
    follows_one_path: bool
    fold_depth: int

    def fail(self, branch: "Branch", cause: str, *fixes: str, key: str | None = None, kind: Kind = ...) -> NoReturn: ...


@dataclass(slots=True, eq=False)
class Branch:
    job: JobView = field(repr=False)
    parent: "Branch | None" = field(default=None, repr=False)  # The root, which is the empty output, has none.
    length: int = 0  # The number of output tokens, including a forced prefix.
    last: Choice | None = None
    logprob: float = 0.0  # The sum of its tokens' log-probabilities under the model, before any stage.
    finish_reason: FinishReason | None = None
    score: float | None = None  # A strategy or a method may set this. It becomes the record's `score`.

    lookahead: tuple[int, ...] = ()  # Tokens that the strategy will append. They run in the branch's forward pass.
    scan: StopScan | None = None  # The state of the search for stop strings.
    nodes: tuple[Node, ...] = ()  # Its node in the prefix cache for each of `rules.prefills`, once it was yielded.
    predictions: Mapping[Context | None, Prediction] | None = None  # Logits are large, so they last for one step.
    _decoded: Decoded | None = None

    @property
    def tokenizer(self) -> Codec:
        return self.job.rules.vocabulary.codec

    @property
    def choice(self) -> Choice:
        if self.last is None:
            raise RuntimeError("the root branch has no token")
        return self.last

    @property
    def prediction(self) -> Prediction:
        """The main model's logits and hidden states after this branch."""
        return self._prediction_in(None)

    def options_in(self, context: Context) -> Options:
        """The logits of the next token under one of a method's own contexts."""
        options = Options.of(self._prediction_in(context).logits)
        if not math.isfinite(options.moments.peak):
            self.job.fail(self, "the model gave NaN or infinite logits under the other context", kind="model")
        return options

    def _prediction_in(self, context: Context | None) -> Prediction:
        if self.predictions is None:
            raise RuntimeError("a branch has logits only from the `yield` that names it until the next one")
        return self.predictions[context]

    def lineage(self, most: float = math.inf) -> "list[Branch]":
        """The branches that end with each of its tokens, oldest first. `most` keeps only that many of the latest."""
        found: list[Branch] = []
        branch = self
        while branch.parent is not None and len(found) < most:
            found.append(branch)
            branch = branch.parent
        return found[::-1]

    def ancestor(self, length: int) -> "Branch":
        branch = self
        while branch.parent is not None and branch.length > length:
            branch = branch.parent
        return branch

    def choices(self) -> list[Choice]:
        return [branch.choice for branch in self.lineage()]

    def tokens(self, most: float = math.inf) -> list[int]:
        """The generated token ids, or the latest `most`. This walks the list, unlike `history` and `fold`."""
        return [branch.choice.token for branch in self.lineage(most)]

    @property
    def text(self) -> str:
        """The generated text, as the record would have it if the output ended here."""
        return "".join(self.pieces())

    def pieces(self) -> list[str]:
        """The text of each token, such that the pieces join to `text`."""
        pieces = [branch.decoded.piece for branch in self.lineage()]
        if self.scan and self.scan.cut:  # A stop string is cut from the end.
            remaining = sum(map(len, pieces)) - self.scan.cut
            for position, piece in enumerate(pieces):
                pieces[position] = piece[: max(remaining, 0)]
                remaining -= len(piece)
        elif unfinished_character := self.decoded.detokenizer.flush():
            ordinary = [at for at, token in enumerate(self.tokens()) if not self.tokenizer.is_special(token)]
            pieces[ordinary[-1]] += unfinished_character
        return pieces

    @property
    def decoded(self) -> Decoded:
        """The last token's text. Each token is decoded once, when the text is first needed."""
        undecoded = []
        branch = self
        while branch._decoded is None and branch.parent is not None:
            undecoded.append(branch)
            branch = branch.parent
        decoded = branch._decoded or Decoded("", self.job.rules.detokenizer, self.job.rules.first_scan)
        for branch in reversed(undecoded):
            token = branch.choice.token
            piece, detokenizer = decoded.detokenizer.advance(token)
            spans, thought = decoded.thought.advance(piece, detokenizer.hidden_spelling(token))
            decoded = branch._decoded = Decoded(piece, detokenizer, thought, spans)
        return decoded

    @property
    def thought(self) -> ThoughtScan:
        return self.decoded.thought

    def text_to_respell(self, of: str | None = None) -> str:
        """What is left to spell of a rolled-back token. Nothing is left once a forced token has spelled other text."""
        for rollback in reversed(self.job.rules.rollbacks):
            text = label(self.tokenizer, rollback.token)
            since = self.length - rollback.position
            if of in (None, rollback.of) and 0 <= since < len(text):
                spelled = "".join(label(self.tokenizer, token) for token in self.tokens(since))
                if text.startswith(spelled) and text != spelled:
                    return text.removeprefix(spelled)
        return ""

    def history(self) -> Ints:
        """Every token that the decoder has seen, starting with the prompt, as a read-only array."""
        buffer = self.fold("history", lambda: _TokenBuffer(self.job.rules.start), _TokenBuffer.appended)
        view = buffer.tokens[: len(self.job.rules.start) + self.length]
        view.flags.writeable = False
        return view

    def stream(self) -> bytes:
        """The name of a random stream of this branch's own, for draws that must differ between beams."""
        return self.fold("stream", bytes, lambda stream, branch: extend_stream(stream, branch.choice.token))

    def fold(self, key: Hashable, first: Callable[[], T], after: "Callable[[T, Branch], T]") -> T:
        """Compute a running value: `first()` at the root, and `after(value, child)` for each token.

        The values of recent branches are cached under `key`, so a step usually calls `after` only once.
        Sibling branches start from the same value, so `after` must not change the value that it is given.
        """
        by_length: dict[int, dict[Branch, T]] = self.job.memo.setdefault(key, FoldCache())
        uncached = []
        branch = self
        while branch.parent is not None and branch not in by_length.get(branch.length, ()):
            uncached.append(branch)
            branch = branch.parent
        cached = by_length.setdefault(branch.length, {})
        if branch not in cached:
            cached[branch] = first()
        value = cached[branch]
        for branch in reversed(uncached):
            value = after(value, branch)
        by_length.setdefault(self.length, {})[self] = value
        for length in [length for length in by_length if length < self.length - self.job.fold_depth]:
            del by_length[length]
        return value


class FoldCache(dict[int, dict[Branch, Any]]):
    """The values that `Branch.fold` has computed under one key, by the branches' lengths."""

    def keep_only(self, branches: Container[Branch | None]) -> None:
        kept = [(branch, value) for values in self.values() for branch, value in values.items() if branch in branches]
        self.clear()
        for branch, value in kept:
            self.setdefault(branch.length, {})[branch] = value


class _TokenBuffer:
    """A growable array of tokens. A branch shares its parent's buffer, unless a sibling has appended to it first."""

    def __init__(self, tokens: tuple[int, ...] | Ints) -> None:
        self.used = len(tokens)
        self.tokens = np.empty(2 * self.used + 64, np.int64)
        self.tokens[: self.used] = tokens

    def appended(self, branch: Branch) -> "_TokenBuffer":
        position = len(branch.job.rules.start) + branch.length - 1
        can_share = self.used == position < len(self.tokens)
        buffer = self if can_share else _TokenBuffer(self.tokens[:position])
        buffer.tokens[position] = branch.choice.token
        buffer.used += 1
        return buffer
