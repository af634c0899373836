"""A trial run of a file in a child process, which also measures the model's KV cache.

libllama checks much of a file with assertions, and a failed assertion aborts the whole process.
"""

import json
import os
import re
import resource
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from decodecli.models.runners.libllama.context import Context
from decodecli.models.runners.libllama.library import LlamaModel, llama


class Findings(NamedTuple):
    token_bytes: int  # The keys and values of one token.
    state_bytes: int  # The recurrent state of one sequence.
    hidden_excludes_logits: bool  # Whether a pass that returns hidden states has no logits, as with LFM2.


def try_in_child(paths: Sequence[Path]) -> Findings:
    """Raises RuntimeError with libllama's reason if it cannot run the file."""
    command = [sys.executable, "-P", "-m", __name__, *map(str, paths)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "GGML_NO_BACKTRACE": "1"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=environment) as child:
        try:
            llama()  # This process imports the library while it waits.
            output, errors = child.communicate()
        finally:
            child.kill()
    if child.returncode == 0:
        return Findings(*json.loads(output.splitlines()[-1]))
    *_, reason = [f"it ended with signal {-child.returncode}", *errors.decode(errors="replace").strip().splitlines()]
    raise RuntimeError(re.sub(r"^\S+:\d+: |^\s*what\(\):\s*", "", reason))  # An assertion starts with its source line.


def _measure(paths: Sequence[Path]) -> Findings:
    api = llama()
    model = LlamaModel(paths, repack=False)
    context = Context(model, cells=0, sequences=2)
    if api.llama_model_has_encoder(model.handle) or api.llama_model_is_diffusion(model.handle) or not context.is_causal:
        raise RuntimeError("it is not a causal language model, which is the only kind that this runner takes")
    if not context.decode([0, 0, 0], [0, 0, 1], [0, 1, 1], [2], hidden=False):
        raise RuntimeError("it has no room for three tokens")
    context.logits(1)
    one_token, two_tokens = map(context.sequence_bytes, (0, 1))
    token_bytes = two_tokens - one_token
    state_bytes = one_token - token_bytes if model.is_recurrent else 0
    context.decode([0], [1], [0], [0], hidden=True)
    return Findings(token_bytes, state_bytes, hidden_excludes_logits=not api.llama_get_logits(context.handle))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        print(json.dumps(_measure([Path(name) for name in sys.argv[1:]])))
    except (RuntimeError, MemoryError) as error:
        sys.exit(" ".join(str(error).split()))
