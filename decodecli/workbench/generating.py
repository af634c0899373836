"""The jobs of `Workbench.generate`."""

import secrets
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial

from decodecli.decoding.job import Job
from decodecli.decoding.trace import Trace
from decodecli.engine.budget import Budget
from decodecli.errors import DecodeError
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt, Truncation
from decodecli.records.output import Output
from decodecli.workbench.call import Submission
from decodecli.workbench.encoding import join_notes
from decodecli.workbench.plan import Plan
from decodecli.workbench.recording import job_records, refused_record
from decodecli.workbench.request import Request


def generation_groups(
    prompts: Iterable[Prompt],
    plans: Sequence[Plan],
    budget: Budget,
    truncate: Truncation | None,
    *,
    isolate: bool,
    dead_ends: bool,
) -> Iterator[Iterator[Submission[Output]]]:
    """One group of submissions for each prompt, or with `isolate`, one for each prompt and profile."""
    for prompt in prompts:
        # Profiles without a seed share this one, so that their outputs differ only where their settings do.
        fresh_seed = secrets.randbits(32) if prompt.seed is None else prompt.seed
        requests = []
        for plan in plans:
            profile = plan.profile
            if not all((profile.name, index) in prompt.done for index in range(profile.outputs)):
                seed = fresh_seed if profile.common.seed is None and profile.strategy.samples else profile.common.seed
                requests.append(Request(plan, prompt.for_template(profile.about.template), seed, truncate))
        if isolate:
            yield from (_submissions([request], budget, object(), dead_ends) for request in requests)
        else:
            yield _submissions(requests, budget, None, dead_ends)


def _submissions(
    requests: Sequence[Request], budget: Budget, scope: Hashable, dead_ends: bool
) -> Iterator[Submission[Output]]:
    """Jobs are created lazily, as the engine has room for them, since a prompt may have thousands of samples."""
    layers = frozenset[int]().union(*(one.plan.profile.strategy.hidden_layers | one.plan.layers for one in requests))
    for request in requests:
        try:
            rules = request.prepare(budget, layers, scope)
        except DecodeError as error:
            yield Submission(request, [], partial(_selected, request, [refused_record(request, error)]))
            continue
        request.notes += join_notes("the prefix", request.prefix, rules.detokenizer)
        plan = request.plan
        for samples in _sample_groups(request.prompt, plan.profile):
            jobs = [
                Job(rules, plan.profile.strategy, plan.stages, one, Trace() if dead_ends else None) for one in samples
            ]
            yield Submission(request, jobs, partial(_outputs, request, jobs))


def _sample_groups(prompt: Prompt, profile: Profile) -> Iterator[Sequence[int]]:
    """The sample numbers of each submission. Only the samples that `select` ranks have to wait for each other."""
    count = profile.common.num_return_sequences
    if profile.strategy.ranks_outputs:
        yield [0]
    elif profile.selection.select:
        yield range(count)
    else:
        yield from ([sample] for sample in range(count) if (profile.name, sample) not in prompt.done)


def _outputs(request: Request, jobs: Sequence[Job]) -> list[Output]:
    return _selected(request, job_records(request, jobs))


def _selected(request: Request, outputs: list[Output]) -> list[Output]:
    """Apply `select`, and leave out the outputs that a resumed run has saved already."""
    selection = request.plan.profile.selection
    if selection.select:
        outputs = selection.best_of(outputs)
    return [output for output in outputs if (output.profile, output.index) not in request.prompt.done]
