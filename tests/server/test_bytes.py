"""Tokens that hold only part of a character."""

import numpy as np
import pytest
import tokenizers
import transformers

from decodecli.models.tokenizer import FileTokenizer, TransformersTokenizer
from tests.server.conftest import serving
from tests.support.table import table

TEXT = "é😀a"
TEMPLATE = "{{ messages[0].content }}"


def byte_level():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    entries = [*alphabet, "ðŁ", "Ã©"]  # These two are the first half of an emoji, and all of é.
    model = tokenizers.models.BPE({entry: at for at, entry in enumerate(entries)}, [("ð", "Ł"), ("Ã", "©")])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return FileTokenizer(backend, {}, TEMPLATE)


def byte_fallback():
    entries = ["a", "é", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({entry: at for at, entry in enumerate(entries)}, [], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    return FileTokenizer(backend, {}, TEMPLATE)


@pytest.fixture(scope="module", params=[byte_level, byte_fallback])
def writer(request):
    """A server whose model writes TEXT after a one-token prompt. The alternatives are all the other kind of `a`,
    if there is one, and then the bytes from 0x80 on."""
    tokenizer = request.param()
    size = len(tokenizer.ids())
    spelled = tokenizer.encode(TEXT)
    plain = table(np.zeros(size), letters=tokenizer)
    ranked = [token for data in (b"a", *(bytes([byte]) for byte in range(0x80, 0x88))) for token in range(size)
              if plain.token_bytes(token) == data]  # fmt: skip

    def logits(tokens):
        row = np.zeros(size)
        row[ranked] = np.linspace(5, 1, len(ranked))
        row[spelled[(len(tokens) - 1) % len(spelled)]] = 9
        return row

    with serving(table(logits, letters=tokenizer)) as served:
        yield served, len(spelled)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stop", "text"), [(None, TEXT), ("😀", "é")])
def test_the_bytes_of_a_chats_tokens_join_to_its_content(writer, stream, stop, text):
    served, length = writer
    fields = {"max_tokens": length, "logprobs": True, "top_logprobs": 6, "stream": stream, "stop": stop}
    answer = served.client.chat.completions.create(
        model="greedy", messages=[{"role": "user", "content": "a"}], **fields
    )
    tokens = [token for chunk in (answer if stream else [answer]) for token in chunk.choices[0].logprobs.content]
    assert b"".join(bytes(token.bytes) for token in tokens) == text.encode()
    assert [(token.token, token.bytes) for token in tokens[1:]][-2:] == (
        [] if stop else [(r"\x80", [0x80]), ("a", [97])]
    )
    assert {(r"\x80", 0x80), (r"\x81", 0x81)} < {(one.token, one.bytes[0]) for one in tokens[0].top_logprobs}


@pytest.mark.parametrize("echo", [False, True])
def test_no_two_alternatives_share_a_key(writer, echo):
    served, length = writer
    fields = {"prompt": "a" + TEXT, "echo": True, "max_tokens": 0} if echo else {"prompt": "a", "max_tokens": length}
    found = served.reply({"model": "greedy", "logprobs": 6} | fields)["choices"][0]["logprobs"]
    assert found["tokens"][-4:] in ([r"bytes:\xf0\x9f", r"bytes:\x98", r"bytes:\x80", "a"],
                                    [r"bytes:\x9f", r"bytes:\x98", r"bytes:\x80", "a"])  # fmt: skip
    for token, logprob, top in zip(
        *(found[name][echo:] for name in ("tokens", "token_logprobs", "top_logprobs")), strict=True
    ):
        assert (len(top), top[token], r"bytes:\x81" in top) == (6, logprob, True)


@pytest.mark.parametrize(
    "make", [byte_level, byte_fallback, lambda: TransformersTokenizer(transformers.ByT5Tokenizer())]
)
def test_every_kind_of_tokenizer_gives_its_bytes(make):
    tokenizer = make()
    bench = table(np.zeros(len(tokenizer.ids())), letters=tokenizer)
    text = "".join(map(chr, [*range(1, 0x100), 0xFFFD, 0x4E2D, 0x1F600]))
    assert b"".join(map(bench.token_bytes, tokenizer.encode(text))) == text.encode()
