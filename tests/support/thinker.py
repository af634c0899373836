"""A fake model that recites a script, and so thinks and answers on cue."""

from tests.support.table import pieces_table

TEXT_TAG = ["</", "think", ">"]
THOUGHT = [f" t{number}" for number in range(200)]


def reciting(script, special=()):
    """The prompt `<think>` or `Q` is followed by the script's tokens, which must all differ."""
    texts = ["Q", "<think>", *script]

    def logits(tokens):
        following = min(max(tokens[-1], 1) + 1, len(texts) - 1)
        return [9.0 * (token == following) for token in range(len(texts))]

    return pieces_table(texts, logits, special=[texts.index(one) for one in special])


def recited(script, special=(), prompt="<think>", **keys):
    return next(reciting(script, special).generate([prompt], "greedy", max_new_tokens=len(script), **keys))
