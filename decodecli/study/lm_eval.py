"""The lines that lm-evaluation-harness writes with `--log_samples`.

A line has `arguments` and `resps` for each of a document's requests. A generative task has one request, whose
responses are texts. Other tasks have a request for each choice, whose response is a log-likelihood.
"""

import ast
import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from decodecli.errors import InputError
from decodecli.records.choices import softmax

_FILE_STEM = re.compile(r"samples_(.+)_\d{4}-\d\d-\d\dT[\d.-]+")
_MAX_TARGET = 100_000  # A longer target is not parsed as a list.


def is_sample(fields: Mapping[str, Any]) -> bool:
    return "text" not in fields and "doc_id" in fields and isinstance(fields.get("resps"), list)


def task_name(stem: str) -> str:
    """The task in the name of one of the harness's files. Any other name is returned unchanged."""
    return found[1] if (found := _FILE_STEM.fullmatch(stem)) else stem


def sources(fields: Mapping[str, Any]) -> dict[str, str]:
    """The `--field` options that read a line. The text is the model's own, before the harness's filters."""
    found = {"text": "resps[0]", "id": "doc_id"} | ({"reference": "target"} if "target" in fields else {})
    if _requests(fields):
        found["prompt"] = "arguments.gen_args_0.arg_0" if isinstance(fields["arguments"], dict) else "arguments[0][0]"
    return found


def has_likelihoods(fields: Mapping[str, Any]) -> bool:
    """Whether the responses are log-likelihoods. They are saved as strings, and so look like generated text."""
    match fields["resps"], _requests(fields):
        case ([[list(), *_], *_], _) | (_, [[_, str(), *_], *_]):
            return True
        case [[response]], [[_]]:  # A perplexity task's request has only a text to score.
            return bool(re.fullmatch(r"-\d+\.\d+", str(response)))
    return False


def references(fields: Mapping[str, Any]) -> Any:
    """The target. The harness saves a list of targets as Python prints it."""
    target = fields["target"]
    document = fields.get("doc")
    items = _as_list(target)
    is_own_text = isinstance(document, dict) and target in document.values()
    return items if items and all(isinstance(one, str) for one in items) and not is_own_text else target


def as_choices(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A line of log-likelihoods, as the fields that `classify` writes.

    The result has a `reference` only if the likeliest choice is what the harness's own `acc` graded.
    """
    try:
        requests = [(request[0], request[1].strip()) for request in _requests(fields)]
        scored = [(*request, float(own[0][0])) for request, own in zip(requests, fields["resps"], strict=True)]
        # The harness scores each choice again without a prompt, for mutual information.
        contexts, texts, logprobs = zip(*(one for one in scored if one[0] or not scored[0][0]), strict=True)
        if not all(-math.inf < logprob <= 1 for logprob in logprobs):
            raise ValueError
    except (TypeError, ValueError, LookupError, AttributeError):
        raise InputError("this task of lm-evaluation-harness has neither generated texts nor scored choices") from None
    best = int(np.argmax(logprobs))
    found: dict[str, Any] = {"text": texts[best]}
    if len(texts) < 2 or len(set(contexts)) > 1:
        return found

    targets = [str(one).strip() for one in _as_list(fields.get("target")) or [fields.get("target")]]
    by_index = [at for at in range(len(texts)) if str(at) in targets]
    by_text = [at for at, text in enumerate(texts) if text in targets]
    for right in (by_index, by_text):
        if right and fields.get("acc") in (None, best in right):
            each = zip(texts, logprobs, softmax(np.array(logprobs)).tolist(), strict=True)
            scores = [dict(zip(("text", "logprob", "probability"), one, strict=True)) for one in each]
            return found | {"choice_scores": scores, "reference": [texts[at] for at in right]}
    return found


def _requests(fields: Mapping[str, Any]) -> list[Any]:
    """Each request's arguments, as a list. Older releases of the harness save them that way."""
    given = fields.get("arguments")
    if isinstance(given, dict):
        return [_in_order(one) if isinstance(one, dict) else one for one in _in_order(given)]
    return given if isinstance(given, list) else []


def _in_order(numbered: Mapping[str, Any]) -> list[Any]:
    """The values of keys such as `arg_2` and `arg_10`, which another tool may have sorted as text."""
    return [numbered[key] for key in sorted(numbered, key=lambda key: (len(key), key))]


def _as_list(target: Any) -> list[Any]:
    if isinstance(target, str) and target.startswith("[") and len(target) < _MAX_TARGET:
        with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            target = ast.literal_eval(target)
    return target if isinstance(target, list) else []
