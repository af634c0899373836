"""`diff`, which runs each check on each candidate."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from decodecli.diffing.answers import Answers
from decodecli.diffing.check import Check
from decodecli.diffing.divergence import REFERENCE, CandidateFailed, Measurement, Meter
from decodecli.diffing.front_ends import FrontEnd, LocalFrontEnd, ServerFrontEnd
from decodecli.diffing.inputs import Inputs, read_inputs
from decodecli.diffing.loading import LoadedModels, ModelSpec, Source
from decodecli.diffing.result import CHECKS, Comparison, Diff, not_asked
from decodecli.diffing.stop_tokens import check_stop_tokens
from decodecli.diffing.template import check_template, render_both
from decodecli.diffing.texts import Texts
from decodecli.diffing.tokenizer import check_tokenizer, counts_agree
from decodecli.diffing.weights import check_arithmetic, check_weights
from decodecli.errors import DecodeError, ModelError, log, refuse_unused
from decodecli.jobs.kl import AddedTokens
from decodecli.models.gguf.file import GgufFile
from decodecli.models.loading import LoadOptions
from decodecli.profiles.resolve import ProfileSpec, unique_name
from decodecli.records.identity import is_remote, is_url, needs_local_model
from decodecli.remote.address import Address, check_key_has_one_owner
from decodecli.study.grading import GRADE_TIMEOUT, GradeRule
from decodecli.study.study import Progress
from decodecli.workbench.workbench import Prompts, Workbench

DEFAULT_TOKENS = 2000

_SHARED_IDS = 0.9  # Two models are compared by token id if at least this share of the ids mean the same in both.
_MOST_FOR_A_SERVER = 32  # Each of the person's prompts costs a request to see its template, and one for its tokens.


def diff(
    reference: ModelSpec,
    candidate: ModelSpec | Sequence[ModelSpec],
    *more: ModelSpec,
    prompts: Prompts | None = None,
    profile: ProfileSpec | None = None,
    grade: GradeRule | None = None,
    grade_timeout: float = GRADE_TIMEOUT,
    request: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    tokens: int = DEFAULT_TOKENS,
    seed: int | None = None,
    device: str = "auto",
    dtype: str = "auto",
    runner: str = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    **server: Any,
) -> Diff:
    """Find why each candidate behaves differently from the reference. The options are those of `decode diff`.

    A model is anything that `--model` takes, or a `Workbench`. `revision` is the reference's, and `dtype` and `runner`
    are the candidates'. `server` holds the arguments that `Workbench` takes for a URL, such as `engine`. `progress` is
    called with the number of tokens that have been compared, and the total.
    """
    if unknown := server.keys() - {"engine", "concurrency", "lossy", "request_timeout", "api_key"}:
        raise TypeError(f"diff() got an unexpected keyword argument {min(unknown)!r}")
    if type(tokens) is not int or tokens < 1:
        raise DecodeError(f"tokens should be a whole number of at least 1, got {tokens!r}")
    given = [*(candidate if isinstance(candidate, list | tuple) else [candidate]), *more]
    original, *candidates = map(_as_name_or_workbench, [reference, *given])
    if not candidates:
        raise DecodeError("no candidate was given")
    if _is_server(original):
        raise needs_local_model("the reference")
    if not any(map(_is_server, candidates)):
        refuse_unused({**server, "request": request}, "a server")
    if all(_is_server(one) or not isinstance(one, str) for one in candidates):
        refuse_unused({"dtype": dtype, "runner": runner}, "a candidate that is loaded from its files")
    check_key_has_one_owner([Address.parse(one) for one in candidates if isinstance(one, str) and is_url(one)])
    if isinstance(request, str | os.PathLike):
        from decodecli.diffing.sampler import read_request

        request = read_request(Path(request))
    inputs = read_inputs(prompts, profile, seed, is_graded=grade is not None)
    answers = None if grade is None else Answers(inputs.own, inputs.answering, grade, grade_timeout, inputs.seed)

    with _each_note_once():
        options = LoadOptions(device=device, trust_remote_code=trust_remote_code)
        opened = [
            (Workbench(one, **server) if isinstance(one, str) else one)
            if _is_server(one)
            else Source(one, replace(options, dtype=dtype, runner=runner))
            for one in candidates
        ]
        first = Source(original, replace(options, revision=revision)).under_floats
        local = [one for one in opened if isinstance(one, Source)]
        for source in (first, *local):  # A misspelt name should fail before any work is done.
            _ = source.files
        run = _Run.start(first, inputs, tokens, len(local), progress)
        if answers:
            answers.add(REFERENCE, run.models.get(run.models.reference))
        found = Diff()
        for one, label in zip(opened, _labels(opened), strict=True):
            found.append(run.local(one, label) if isinstance(one, Source) else run.server(one, label, request, local))
            if answers:
                answers.add(label, Workbench(run.models.get(one).model) if isinstance(one, Source) else one)
            if one is not opened[-1]:
                run.models.drop_candidates()
        graded = answers.checks() if answers else {}
    return Diff(
        replace(one, checks={**one.checks, "answers": graded.get(one.label, one.checks["answers"])}) for one in found
    )


@dataclass
class _Run:
    """What the comparisons of all the candidates share."""

    models: LoadedModels
    reference: LocalFrontEnd
    inputs: Inputs
    texts: Texts
    tokens: int
    advance: Callable[[int], None]

    @staticmethod
    def start(source: Source, inputs: Inputs, tokens: int, local_candidates: int, progress: Progress | None) -> "_Run":
        models = LoadedModels(source)
        try:
            models.get(source)
        except ModelError as error:
            if not source.dequantizes:
                raise
            models = LoadedModels(source := Source(source.given, replace(source.options, runner="llama.cpp")))
            models.get(source)
            log.warning("the reference runs in llama.cpp, whose rounding the KL then includes, since %s", error.cause)
        reference = LocalFrontEnd.of(models.get(source).model)
        inputs = inputs.for_model(reference.tokenizer.chat_template, tokens)
        models.get(source).check(inputs.writing)
        texts = Texts(inputs.to_compare, inputs.writing, tokens, inputs.seed, is_built_in=not inputs.own)
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if progress:
                progress(done, tokens * local_candidates)

        return _Run(models, reference, inputs, texts, tokens, advance)

    def local(self, source: Source, label: str) -> Comparison:
        candidate = LocalFrontEnd.of(self.models.get(source).model)
        runtime = self.models.get(source).runtime
        checks = self._text_checks(candidate)
        measured, why_not = self._measure(source, candidate, label)
        files = source.files
        checks["weights"] = check_weights(self.models.reference.files, files, measured, why_not)
        if measured and measured.arithmetic:
            engine = "llama.cpp" if runtime["runner"] == "llama.cpp" else runtime["dtype"]
            checks["arithmetic"] = check_arithmetic(measured, engine)
        elif not measured or not measured.weights:
            checks["arithmetic"] = Check("skipped", why_not, figures={"kl": None})
        elif isinstance(files, GgufFile) and source.options.runner == "auto":
            detail = "libllama is not installed; for llama.cpp's arithmetic, run pip install 'decodecli[llama]'"
            checks["arithmetic"] = Check("skipped", detail, figures={"kl": None})
        elif files is None and runtime["dtype"] != "float32":
            detail = f"the candidate was given already loaded, so weights includes its {runtime['dtype']} arithmetic"
            checks["arithmetic"] = Check("skipped", detail, figures={"kl": None})
        else:
            checks["arithmetic"] = Check("same", "the candidate runs under float arithmetic", figures={"kl": 0.0})
        checks["sampler"] = not_asked("only a server has a sampler of its own")
        facts = {"size": source.size(), "quantization": runtime.get("quantization"), "measured": measured}
        return self._comparison(source.name, label, checks, **facts, given_texts=self.texts.given)

    def server(
        self, bench: Workbench, label: str, request: Mapping[str, Any] | None, local: Sequence[Source]
    ) -> Comparison:
        from decodecli.diffing.sampler import check_sampler  # Other commands should not wait for asyncio.

        candidate = ServerFrontEnd(bench, self.reference)
        checks = self._text_checks(candidate)
        own = next((one for one in (*local, self.models.reference) if _is_served(one, candidate)), None)
        detail = "a server does not give whole distributions; add its file as another candidate"
        if own:
            detail = f"a server does not give whole distributions, but {own.name} is its file"
        checks["weights"] = checks["arithmetic"] = Check("skipped", detail, figures={"kl": None})
        checks["sampler"] = check_sampler(
            bench,
            Workbench(self.models.get(own or self.models.reference).model),
            self.inputs.to_sample,
            profile=self.inputs.profile,
            request=request,
            tokens=self.tokens,
            seed=self.inputs.seed,
            scorer_is_the_servers_model=own is not None,
        )
        return self._comparison(bench.runtime["model"], label, checks, quantization=bench.runtime["quantization"])

    def _comparison(self, name: str, label: str, checks: dict[str, Check], **facts: Any) -> Comparison:
        checks["answers"] = not_asked("no grading rule was given")
        facts |= {"candidate": name, "reference": self.models.reference.name, "profile": self.inputs.writing.name}
        return Comparison(label=label, checks={key: checks[key] for key in CHECKS}, **facts)

    def _text_checks(self, candidate: FrontEnd) -> dict[str, Check]:
        reference = self.reference
        own = self.inputs.own[:_MOST_FOR_A_SERVER] if isinstance(candidate, ServerFrontEnd) else self.inputs.own
        chats = render_both(reference, candidate, own, self.inputs.writing.common)
        template = check_template(reference, candidate, chats, counts_agree=counts_agree(reference, candidate))
        tokenizer = check_tokenizer(reference, candidate, chats, own)
        # A doubled BOS or a lost merge leaves the ids' meaning alone, and so leaves the ids of a common word.
        ours, theirs = (side.plain("the") for side in (reference, candidate))
        has_same_ids = tokenizer.status != "differs" or (theirs.ids or [])[-1:] == (ours.ids or [])[-1:]
        stop_tokens = check_stop_tokens(reference, candidate, has_same_ids=has_same_ids)
        return {"template": template, "tokenizer": tokenizer, "stop_tokens": stop_tokens}

    def _measure(self, source: Source, candidate: LocalFrontEnd, label: str) -> tuple[Measurement | None, str]:
        """The measurement, and the reason for any part of it that is missing."""
        ours, theirs = self.reference.spellings, candidate.spellings
        if sum(one == other for one, other in zip(ours, theirs, strict=False)) < _SHARED_IDS * min(
            len(ours), len(theirs)
        ):
            return None, "the vocabularies differ, so the models cannot be given the same token ids"
        added = AddedTokens.between(self.reference.name, ours, candidate.name, theirs)
        if added.ids:
            log.warning("the KL of %s leaves out the %d tokens that only one model has", label, len(added.ids))
        floats: Source | None = source.under_floats
        why_not = "the candidate can score none of the texts"
        try:
            self.models.get(source.under_floats)
        except DecodeError as error:
            floats, why_not = None, f"only the whole KL is known, since {error.cause}"
        meter = Meter(self.models, source, floats, self.inputs.writing, added, self.reference.tokenizer)
        try:
            return meter.measure(
                self.texts, self.models.rows_per_round(len(ours)), label, self.inputs.seed, self.advance
            ), why_not
        except CandidateFailed as error:
            return None, f"the candidate cannot run: {error.cause}"


def _as_name_or_workbench(model: object) -> str | Workbench:
    if isinstance(model, str | os.PathLike):
        return str(os.fspath(model))
    if not isinstance(model, Workbench):
        fix = "wrap a model in memory as Workbench(model, tokenizer=tokenizer)"
        raise DecodeError(f"a model should be a name, a path or a Workbench, not {type(model).__name__}", fix)
    return model


def _is_server(model: str | Workbench) -> bool:
    return is_url(model) if isinstance(model, str) else is_remote(model.runtime)


def _is_served(source: Source, server: ServerFrontEnd) -> bool:
    """Whether a file that the person named is the server's. A path that only the server names is never opened."""
    if not isinstance(file := source.files, GgufFile):
        return False
    name = file.location.path.name
    if file.location.ollama:  # Ollama names a file by its digest.
        return name in str(server.api.identity)
    size = sum(tensor.size for tensor in file.tensors.values())
    return Path(server.api.model).name == name and size in server.api.identity


def _labels(candidates: Sequence[Source | Workbench]) -> list[str]:
    """The last part of each name, or the whole name if that is needed to tell two candidates apart."""
    names = [one.name if isinstance(one, Source) else str(one.runtime["model"]) for one in candidates]
    short = [name.partition("://")[2].replace("/v1", "") if is_url(name) else Path(name).name or name for name in names]
    labels = [REFERENCE]
    for name, own in zip(names, short, strict=True):
        labels.append(unique_name(own if short.count(own) == 1 else name, labels))
    return labels[1:]


@contextmanager
def _each_note_once() -> Iterator[None]:
    """A model may be loaded several times, and would repeat its notes."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_seen = record.getMessage() in seen
        seen.add(record.getMessage())
        return not was_seen

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
