"""A request is one profile applied to one prompt. Generating, scoring and replaying all prepare theirs here."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from decodecli.decoding.detokenize import Detokenizer, encode_continuation
from decodecli.decoding.memory_estimate import check_fits
from decodecli.decoding.rules import Context, Continuation, Rollback, Rules
from decodecli.decoding.strategy import OutputStart, Ranker
from decodecli.decoding.thinking import scan_after_prompt
from decodecli.engine.budget import Budget
from decodecli.engine.prefix_cache import CacheRoot
from decodecli.engine.task import LogitsRequest
from decodecli.errors import DecodeError, Option
from decodecli.models.model import Model
from decodecli.profiles.few_shot import after_text_shots
from decodecli.prompts.prompt import Prompt, Truncation
from decodecli.workbench.encoding import Encoded, chat_template, encode, encode_like, output_detokenizer
from decodecli.workbench.output_start import space_after, thought_closing, without_last_space, without_trailing_space
from decodecli.workbench.plan import Plan
from decodecli.workbench.truncation import fit_to_window

_CLOSED_THOUGHT = "the prompt opens a thought, which was closed with no thinking so that the choices count as answers"


class Request:
    """`ScoreRequest` and `Replay` override the steps of `prepare` in which they differ from generating."""

    rolls_back_prefix = True  # Whether a method may roll back the last token of the prefix.
    writes_output = True  # Whether the model chooses the output, which may then need stop strings.

    def __init__(self, plan: Plan, prompt: Prompt, seed: int | None, truncate: Truncation | None = None) -> None:
        self.plan = plan
        self.prompt = prompt
        self.seed = seed
        self.truncate = truncate
        self.prefix = plan.profile.common.prefix_for(prompt)
        self.encoded: Encoded | None = None  # This stays None if the prompt cannot be encoded or does not fit.
        self.notes: list[str] = []
        is_text = chat_template(plan.model, plan.profile.common) is None and not plan.model.runner.shape.encoder_decoder
        if prompt.shots and is_text and self.writes_output:
            profile, self.notes = after_text_shots(plan.profile, prompt.shots)
            self.plan = replace(plan, profile=profile)

    @property
    def rows(self) -> int:
        return self.plan.profile.strategy.rows(self.plan.profile.common.num_return_sequences)

    @property
    def ranker(self) -> Ranker | None:
        """The strategy, if the output is one of its texts."""
        strategy = self.plan.profile.strategy
        return strategy if isinstance(strategy, Ranker) else None

    def prepare(self, budget: Budget, layers: frozenset[int] = frozenset(), scope: Hashable = None) -> Rules:
        """Turn the prompt and the profile into the rules of a job. Raises `DecodeError` if they cannot run.

        The prefill also caches the hidden states of `layers`, for other profiles on the same prompt.
        A unique `scope` keeps the job from sharing anything in the prefix cache.
        """
        encoded = self.encode_prompt()
        if encoded.chat:
            self.plan = self.plan.in_chat
        self.prefix = self.plan.profile.common.prefix_for(self.prompt, encoded.continued)
        self.encoded = self.fit_prompt(encoded)
        rules = self.build_rules(self.encoded, layers, scope)
        check_fits(rules, self.rows, budget)
        return rules

    def encode_prompt(self) -> Encoded:
        """Apply the chat template and tokenize."""
        plan = self.plan
        common = plan.profile.common
        encoded = encode(plan.model, self.prompt, common, retokenizes=bool(plan.retokenizer or self.ranker))
        if self.ranker and self._continues_prompt(encoded):
            encoded = encode(plan.model, without_trailing_space(self.prompt), common, retokenizes=True)
        self.plan = plan.with_keys_of(self.prompt)
        return encoded

    def fit_prompt(self, encoded: Encoded) -> Encoded:
        """Truncate the prompt to the context window if that was asked for, and let a method roll back its end."""
        model = self.plan.model
        reserve = _longest_output(*self._ranked_texts(self.ranker, encoded)) if self.ranker else 0
        window = model.runner.shape.window
        if window is not None and reserve >= window:
            cause = f"the longest choice needs {reserve} tokens, but the model's window holds {window}"
            raise DecodeError(cause, "shorten it", key="choices", kind="context_length")
        return self.rolled_back(fit_to_window(model, encoded, self.plan.profile.common, self.truncate, reserve))

    def build_rules(self, encoded: Encoded, layers: frozenset[int], scope: Hashable) -> Rules:
        plan = self.plan
        common = plan.profile.common
        prefill = _prefill(plan.model, encoded.ids, scope, layers | plan.layers)
        contexts = {one: self._context_prefill(one, model, encoded, scope) for one, model in plan.contexts.items()}
        every_step = [prefill, *(request for context, request in contexts.items() if not context.on_demand)]
        if self.ranker:
            prefix, continuations = self._ranked_texts(self.ranker, encoded)
            limit = _longest_output(prefix, continuations)
        else:
            prefix, continuations = self.forced_start(encoded), ()
            limit = self._token_limit(len(prefill.tokens), len(prefix), encoded)

        detokenizer = replace(output_detokenizer(plan.model, encoded), skips_special=common.skip_special_tokens)
        rollbacks = []
        whole_prompt = prefill.tokens
        if encoded.rolled_back is not None:
            whole_prompt += (encoded.rolled_back,)
            rollbacks.append(Rollback("prompt", 0, encoded.rolled_back))
            detokenizer = replace(detokenizer, prompt_tail=detokenizer.advance(encoded.rolled_back)[0])
        if self.rolls_back_prefix and self.prefix and prefix and plan.rolls_back(prefix[-1]):
            rollbacks.append(Rollback("prefix", len(prefix) - 1, prefix[-1]))
            prefix = prefix[:-1]

        return Rules(
            prefill=prefill,
            contexts=contexts,
            layers=plan.layers,
            vocabulary=plan.model.vocabulary,
            detokenizer=detokenizer,
            chat=encoded.chat,
            seed=self.seed or 0,
            outputs=common.num_return_sequences,
            alternatives=plan.alternatives,
            on_logprobs=plan.profile.strategy.on_logprobs,
            prefix=prefix,
            rollbacks=tuple(rollbacks),
            continuations=continuations,
            max_new_tokens=limit,
            min_new_tokens=plan.profile.settings.get("min_new_tokens", 0),
            room=min(map(_room_after, every_step)),
            forced_eos=common.forced_eos_token_id,
            stop_strings=plan.stop_strings,
            stop_sequences=plan.stop_sequences,
            prompt_scan=scan_after_prompt(plan.model.tokenizer, whole_prompt, plan.profile.thinking_tags),
            think_first=plan.profile.think_first,
            is_constrained=any(stage.constrains for stage in plan.stages),
            has_thinking_budget=plan.profile.has_thinking_budget,
        )

    def rolled_back(self, encoded: Encoded) -> Encoded:
        """The prompt without its last token, if the output continues that token directly and a method asks for it."""
        if self._continues_prompt(encoded) and len(encoded.ids) > 1 and self.plan.rolls_back(encoded.ids[-1]):
            return replace(encoded, ids=encoded.ids[:-1], rolled_back=encoded.ids[-1], templated=None)
        return encoded

    def forced_start(self, encoded: Encoded, prefix: str | None = None) -> tuple[int, ...]:
        """The model's forced BOS and then the prefix. As in transformers, that BOS follows only a single token."""
        model = self.plan.model
        follows_one_token = model.runner.shape.encoder_decoder or len(encoded.ids) == 1
        bos = (model.forced_bos,) if model.forced_bos is not None and follows_one_token else ()
        return bos + self.tokenize_output((self.prefix or "") if prefix is None else prefix, encoded)

    def tokenize_output(self, text: str, encoded: Encoded, after: tuple[int, ...] = ()) -> tuple[int, ...]:
        """Tokenize output text that follows the output tokens `after`. No token spans the boundary between them."""
        if not text:
            return ()
        model = self.plan.model
        before = Detokenizer.after(model.tokenizer, output_detokenizer(model, encoded).context + after)
        ids = encode_continuation(model.tokenizer, text) if before.context else model.tokenizer.encode(text)
        model.vocabulary.check(f"the text {text!r:.40}", ids)
        return tuple(ids)

    def _continues_prompt(self, encoded: Encoded) -> bool:
        """Whether the first token that the model chooses comes right after the prompt's own text."""
        return not (self.prefix or encoded.chat or self.plan.model.runner.shape.encoder_decoder)

    def _ranked_texts(self, ranker: Ranker, encoded: Encoded) -> tuple[tuple[int, ...], tuple[Continuation, ...]]:
        """The tokens that are forced, and the ranker's texts that may follow them."""
        model = self.plan.model
        prefix = self.forced_start(encoded, without_last_space(self.prefix or ""))
        is_encoder_decoder = model.runner.shape.encoder_decoder
        before = () if is_encoder_decoder else encoded.ids
        if closing := thought_closing(model.tokenizer, before + prefix, self.plan.profile.thinking_tags):
            prefix += self.tokenize_output(closing, encoded, prefix)
            if _CLOSED_THOUGHT not in self.notes:
                self.notes.append(_CLOSED_THOUGHT)
        is_whole_turn = encoded.chat or is_encoder_decoder
        ends = (model.end_of_turn if encoded.chat else None, *model.vocabulary.eos_ids)
        start = OutputStart(
            tokenize=partial(self.tokenize_output, encoded=encoded, after=prefix),
            space=space_after(model.tokenizer, prefix if is_whole_turn else before + prefix),
            is_whole_turn=is_whole_turn,
            eos=next((token for token in ends if token is not None and token < model.vocabulary.size), None),
        )
        return prefix, ranker.continuations(start)

    def _token_limit(self, prompt_length: int, prefix_length: int, encoded: Encoded) -> int:
        common = self.plan.profile.common
        limit = min(common.max_new_tokens, (common.max_length or 1 << 62) - prompt_length)
        if limit < 1:
            cause = f"the prompt has {prompt_length} tokens, but max_length is {common.max_length}"
            raise DecodeError(cause, "raise it", key="max_length")
        if prefix_length <= limit:
            return limit
        fixes: list[str | Option] = ["raise max_new_tokens"]
        cause = f"the prefix has {prefix_length} tokens, but the output may have {limit}"
        if encoded.continued:
            cause = f"the output continues the assistant's last message, so {cause}"
            fixes.append(Option("hold the message back with {}", "last_message", "reference"))
        raise DecodeError(cause, *fixes, key="max_new_tokens")

    def _context_prefill(self, context: Context, model: Model, encoded: Encoded, scope: Hashable) -> LogitsRequest:
        ids = encoded.ids
        name = "the prompt"
        if context.prompt is not None:
            name = context.prompt_key or "the other prompt"
            try:
                ids = encode_like(self.plan.model, context.prompt, encoded, self.plan.profile.common)
            except DecodeError as error:
                raise error.at(name, key=context.prompt_key) from None
        if context.last_token_only:
            ids = ids[-1:]
        shape = model.runner.shape
        window = shape.source_window if shape.encoder_decoder else shape.window
        if window is not None and len(ids) >= window and not context.on_demand:
            cause = (
                f"the other context has {len(ids)} tokens, but the window of {model.runtime['model']} holds {window}"
            )
            raise DecodeError(cause, f"shorten {name}", key=context.prompt_key, kind="context_length")
        return _prefill(model, ids, scope)


def _longest_output(prefix: tuple[int, ...], continuations: tuple[Continuation, ...]) -> int:
    return len(prefix) + max(len(one.tokens) for one in continuations)


def _prefill(
    model: Model, ids: tuple[int, ...], scope: Hashable, layers: frozenset[int] = frozenset()
) -> LogitsRequest:
    if not model.runner.shape.encoder_decoder:
        return LogitsRequest(CacheRoot(model.runner, (), scope), ids, layers)
    assert model.decoder_start is not None
    return LogitsRequest(CacheRoot(model.runner, ids, scope), (model.decoder_start,), layers)


def _room_after(prefill: LogitsRequest) -> float:
    window = prefill.root.runner.shape.window
    return math.inf if window is None else window - len(prefill.tokens)
