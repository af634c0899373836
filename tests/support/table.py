"""A fake model that returns given values, for strategies whose right answer can be worked out."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from decodecli import Workbench
from decodecli.decoding.trace import Trace
from decodecli.models.logits import split_logits
from decodecli.models.model import Model
from decodecli.models.runners.contract import Capabilities, ForwardOutput, ModelShape
from decodecli.models.vocabulary import Vocabulary
from decodecli.profiles.files import shipped_names


class Letters:
    """Token 0 is `a`, 1 is `b`, and so on. EOS ids have no text."""

    chat_template = None

    def __init__(self, size, special):
        self.size, self.special = size, set(special)

    def encode(self, text):
        return [ord(letter) - ord("a") for letter in text if letter >= "a"]

    encode_prompt = encode

    def decode(self, ids):
        return "".join(chr(ord("a") + token) for token in ids if token not in self.special)

    def spelling(self, token):
        return "</s>" if token in self.special else self.decode([token])

    def is_special(self, token):
        return token in self.special

    def serialised(self):
        return None


class Pieces(Letters):
    """Each token is one of the given texts, and the longest that fits is taken."""

    def __init__(self, texts, special):
        super().__init__(len(texts), special)
        self.texts = texts

    def encode(self, text):
        ids = []
        while text:
            piece = max((one for one in self.texts if text.startswith(one)), key=len, default=None)
            ids.append(0 if piece is None else self.texts.index(piece))
            text = text[len(piece or "?") :]
        return ids

    encode_prompt = encode

    def decode(self, ids):
        return "".join(self.texts[token] for token in ids if token not in self.special)

    def spelling(self, token):
        return self.texts[token]


class Seen(NamedTuple):
    tokens: tuple
    size: int = 0


class TableRunner:
    name = backend = "table"
    device = "cpu"
    dtype = "float32"

    def __init__(self, logits_of, size, window, resumes="anywhere"):
        self.logits_of = logits_of
        self.shape = ModelShape(size, 1, window)
        self.capabilities = Capabilities(resumes)
        self.embeddings = np.random.default_rng(0).normal(size=(size, 8)).astype(np.float32)
        self.passes = []  # The feeds of each.

    @property
    def pass_count(self):
        return len(self.passes)

    @property
    def tokens_read(self):
        return sum(len(feed.tokens) for feeds in self.passes for feed in feeds)

    def forward(self, feeds):
        self.passes.append(list(feeds))
        return [self._read(feed) for feed in feeds]

    def _read(self, feed):
        tokens = (*(feed.state.tokens if feed.state else ()), *feed.tokens)
        paths = [tokens[: len(tokens) + offset + 1] for offset in range(-len(feed.tokens), 0)]
        logits = np.array([self.logits_of(paths[offset]) for offset in feed.logits_at], np.float32)
        saved = {"anywhere": paths, "at_ends": paths[-1:], "never": []}[self.capabilities.resumes]
        states = [None] * (len(paths) - len(saved)) + list(map(Seen, saved))
        hidden = self.embeddings[list(feed.tokens)]
        rows = split_logits(logits)
        for row, offset in zip(rows, feed.logits_at, strict=True):
            row.exits = dict.fromkeys(feed.spec.exits, self.embeddings @ hidden[offset] if feed.spec.exits else None)
        return ForwardOutput(states, rows, dict.fromkeys(feed.layers, hidden))


def table(logits, *, eos=(), window=None, resumes="anywhere", letters=None, **options):
    """`logits` is one row for every step, a row for each last token, or a function of all tokens so far."""
    if not callable(logits):
        rows = np.asarray(logits)
        logits = (lambda tokens: rows) if rows.ndim == 1 else (lambda tokens: rows[tokens[-1]])
    size = len(logits((0,)))
    letters = letters or Letters(size, eos)
    runner = TableRunner(logits, size, window, resumes)
    runtime = {"model": "table", "revision": None, "device": "cpu", "dtype": "float32", "runner": "table"}
    return Workbench(Model(runner, letters, Vocabulary(letters, size, tuple(eos)), runtime), **options)


def pieces_table(texts, logits, special=()):
    return table(logits, letters=Pieces(texts, special))


def log(probabilities):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(probabilities, np.float64))


def markov(size, seed, spread=1.5):
    """Log-probabilities [last token, next token]."""
    logits = np.random.default_rng(seed).normal(size=(size, size)) * spread
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def sequences(chain, start, length, eos):
    """Every possible output, with its log-probability."""
    found = {}
    for count in range(1, length + 1):
        for tokens in itertools.product(range(len(chain)), repeat=count):
            if not set(tokens[:-1]) & set(eos) and (tokens[-1] in eos or count == length):
                found[tokens] = math.fsum(chain[pair] for pair in itertools.pairwise((start, *tokens)))
    return found


def outputs(bench, prompt=(0,), strategy="greedy", **keys):
    return list(bench.generate([prompt], {"strategy": strategy, **keys}))


def one(bench, prompt=(0,), strategy="greedy", **keys):
    [output] = outputs(bench, prompt, strategy, **keys)
    return output


def drawn(bench, strategy="sample", draws=2000, **keys):
    """How often each token is drawn first."""
    found = outputs(bench, (0,), strategy, max_new_tokens=1, seed=0, num_return_sequences=draws, **keys)
    return np.bincount([output.token_ids[0] for output in found], minlength=bench._model.vocabulary.size)


def assert_fits(counts, probabilities):
    """A chi-square test. Draws are seeded, so it cannot fail by chance once it has passed."""
    from scipy.stats import chisquare

    counts, expected = np.asarray(counts), np.asarray(probabilities) / np.sum(probabilities)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], expected[expected > 0] * counts.sum()).pvalue > 0.001


# One profile of each main strategy, and beam sampling.
EVERY_STRATEGY = {
    "greedy": {"strategy": "greedy"},
    "top_k": {"strategy": "top_k", "top_k": 3, "seed": 1},
    "top_p": {"strategy": "top_p", "top_p": 0.9, "seed": 1},
    "beam": {"strategy": "beam", "num_beams": 3},
    "beam_sampling": {"strategy": "beam", "num_beams": 3, "do_sample": True, "seed": 1},
    "contrastive": {"strategy": "contrastive", "top_k": 3},
    "stratified": {"strategy": "stratified", "special_token": 1, "first_temperature": 2.0, "top_k": 3, "seed": 1},
}


_FOR_ANY_MODEL = {"contrastive_decoding": ",amateur_model=null", "guidance": ",negative_prompt=null"}
# No choices suit every tokenizer, so `classify` is left to tests/decoding/test_classify.py.
SHIPPED_FOR_ANY_MODEL = [name + _FOR_ANY_MODEL.get(name, "") for name in shipped_names() if name != "classify"]


def final_chances(logits, prompt="a", **keys):
    """The distribution that a profile draws its first free token from."""
    bench = table(logits)
    length = len(keys.get("prefix") or "") + 1
    [output] = bench.generate(prompt, {"strategy": "sample", "seed": 0, **keys, "max_new_tokens": length})
    assert output.error is None
    trails = []
    trace = Trace(output.token_ids, range(length, length + 1), lambda _, trail: trails.append(trail))
    replay = bench._replay(output, alternatives=0)
    job = replay.search_job(replay.rules, trace)
    bench._engine.submit(job)
    while not job.ended:
        bench.step()
    options = trails[0][-1].options
    chances = np.zeros(len(logits))
    chances[options.ids] = np.exp(options.logprobs().astype(np.float64))
    return chances


def essence(outputs):
    return [(output.tokens, output.score, output.finish_reason) for output in outputs]
