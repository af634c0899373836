"""Questions about one step that are answered on demand, even while the output is being generated."""

from collections.abc import Sequence
from dataclasses import replace

from decodecli import Explanation, Outcomes, Output
from decodecli.explorer.session import EXPLAINED_TOKENS, Session

_ENDINGS = 6
_ENDING_TOKENS = 64  # An ending is followed for at most this many tokens.
_ENDING_BUDGET = 800  # Half of this is enough to finish each ending greedily.


def up_to(output: Output, step: int) -> Output:
    return replace(output, tokens=output.tokens[:step])


async def explain_last(session: Session, output: Output, texts: Sequence[str] = ()) -> Explanation:
    """What the stages do at the output's last step, or would have done if its token was forced."""
    step = len(output.tokens)
    unforced = _unforced(output, step)
    [found] = await session.collect(
        lambda: session.bench.start_explain(unforced, step, alternatives=EXPLAINED_TOKENS, tokens=texts, search=False)
    )
    return found


async def removals(session: Session, output: Output) -> dict[int, str | None]:
    """For each forced step, the stage that would have removed its token. Greedy decoding counts as a last stage."""
    steps = [step for step, token in enumerate(output.tokens, 1) if token.forced]
    if not steps:
        return {}
    unforced = _unforced(up_to(output, steps[-1]), 1)
    explanations = await session.collect(lambda: session.bench.start_explain(unforced, alternatives=2, search=False))
    return {step: _remover(explanations[step - 1]) for step in steps}


async def endings(session: Session, output: Output, step: int) -> Outcomes:
    limit = min(output.settings["max_new_tokens"], step - 1 + _ENDING_TOKENS)
    limits = {"max_new_tokens": limit, "min_new_tokens": min(output.settings.get("min_new_tokens", 0), limit)}
    [found] = await session.collect(
        lambda: session.bench.endings(output, step, top=_ENDINGS, budget=_ENDING_BUDGET, **limits)
    )
    if found.record.failure:
        raise found.record.failure
    return found


def space_variants(text: str) -> list[str]:
    """The text, and if it is a word, the same word with or without a leading space."""
    word = text.removeprefix(" ")
    return [text, word if word != text else f" {word}"] if word[:1].strip() else [text]


def greedy_choice(explanation: Explanation) -> int | None:
    """The id of the token that the strategy takes, if that strategy is greedy decoding."""
    if explanation.output.settings.get("strategy") != "greedy":
        return None
    return max(explanation.stages[-1].tokens, key=lambda token: token.probability).id


def _remover(explanation: Explanation) -> str | None:
    token = next(token for token in explanation.tokens if token.chosen)
    return token.removed_by or (None if greedy_choice(explanation) in (None, token.id) else "greedy")


def _unforced(output: Output, first_step: int) -> Output:
    """The stages do not run at a forced step, so the tokens from `first_step` on are marked as chosen."""
    tokens = [
        *output.tokens[: first_step - 1],
        *(replace(one, forced=False) for one in output.tokens[first_step - 1 :]),
    ]
    is_in_prefix = all(token.forced for token in output.tokens[:first_step]) and "perplexity" not in output.extra
    return replace(output, tokens=tokens, settings=output.settings | ({"prefix": None} if is_in_prefix else {}))
