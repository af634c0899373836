"""The course that `run`, `compare` and `sweep` share: read the prompts, load the model, decode, and write."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from rich.console import Console

from decodecli import DecodeError, Output, Usage
from decodecli.cli import signals
from decodecli.cli.destination import Destination
from decodecli.cli.inputs import Prompts, read_prompts, stdin_holds_input
from decodecli.cli.options.inputs import InputOptions
from decodecli.cli.options.jobs import JobOptions
from decodecli.cli.options.model import LoadingOptions
from decodecli.cli.options.output import OutputOptions
from decodecli.cli.terminal import say
from decodecli.cli.writing import PageMaker, Writer
from decodecli.jobs.cluster import Cluster, cluster
from decodecli.jobs.model_pool import ModelPool
from decodecli.jobs.resume import Progress, digest
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.prompts.sources import PromptSource
from decodecli.records.saved import Saved
from decodecli.render.page import PageSink
from decodecli.render.parts import counted
from decodecli.render.sinks import Sink

ViewMaker = Callable[[Writer, Callable[[], Usage], Console], Sink]
Decode = Callable[[Iterable[Prompt], Sequence[Profile]], Generator[Output]]
Schedule = Callable[[Decode, Iterator[Prompt], Sequence[Profile]], Generator[Output]]


def decode_prompts(
    profiles: Sequence[Profile],
    model: LoadingOptions,
    inputs: InputOptions,
    output: OutputOptions,
    job: JobOptions,
    *,
    piped_format: str,
    view: ViewMaker | None,
    isolate: bool = False,
    tree: bool = False,
    picked_seed: int | None = None,
    tap: Callable[[Saved], None] | None = None,
    check: Callable[[Prompts], None] = lambda prompts: None,
    schedule: Schedule | None = None,
    page: PageMaker = PageSink,
) -> int:
    """Returns the exit status.

    `--resume` finds `picked_seed` again. `tap` is shown every record, saved or new, and `check` the prompts before
    any work. A `schedule` chooses which profiles meet which prompts, and in what order.
    """
    if job.workers and job.ray is None:
        raise DecodeError("--workers needs --ray")
    prompts = read_prompts(inputs, profiles, job.shard)
    check(prompts)
    with ExitStack() as stack:
        destination = stack.enter_context(Destination(output.out, overwrite=output.overwrite, resume=job.resume))
        chosen = destination.choose_format(output.output_format, piped_format, tree=tree)
        if schedule and chosen == "text":
            raise DecodeError(
                "text has a line for every prompt and cell, which are not all run", "use --out FILE.jsonl"
            )
        stamp = _stamp(profiles, prompts, inputs, output, job) if destination.path and chosen == "jsonl" else None
        progress = None
        if job.resume:
            if not stamp or not destination.path or not destination.path.is_file() or output.overwrite:
                raise DecodeError("--resume needs --out FILE.jsonl, and no --overwrite")
            progress = _read_progress(Progress(destination.path, profiles, stamp), prompts, tap)

        source = prompts if isinstance(prompts, PromptSource) else None
        outputs_of = {profile.name: profile.outputs for profile in profiles}
        writer = Writer(destination, chosen, outputs_of, source, strict=output.strict, page=page, all_run=not schedule)
        decoder = _start(stack, model, job, warm_up=isolate)
        options: dict[str, Any] = {
            "alternatives": output.alternatives,
            "truncate": inputs.truncate,
            "isolate": isolate,
            "dead_ends": tree,
        }

        def decode(some: Iterable[Prompt], cells: Sequence[Profile]) -> Generator[Output]:
            return decoder.generate(iter(some), cells, watch=writer.watch, **options)

        remaining = _remaining(prompts, progress)
        outputs = schedule(decode, remaining, profiles) if schedule else decode(remaining, profiles)
        if progress:
            progress.check_models(decoder.runtimes)
            destination.keep(progress.size)
            for profile, prompt_id in progress.cut_short:
                writer.notes.count_cut_short(profile, prompt_id)

        def prepare(record: Output) -> Output:
            if stamp:
                record = replace(record, extra=record.extra | {"job": stamp | {"seed": picked_seed}})
            if tap:
                tap(Saved(f"prompt {record.id}", record.to_dict()))
            return record

        drawn = partial(view, writer, lambda: decoder.usage) if view else None
        status = writer.write(outputs, drawn, prepare=prepare, saved=progress.records if progress else 0)
        if progress and progress.records:
            progress.restore_order()

    if chosen == "table" and (inputs.argument, inputs.prompt) != (None, None) and stdin_holds_input():
        say("standard input was left unread; to use it, drop the argument and pass --template 'Summarise: {prompt}'")
    return 1 if progress and progress.failures else status


def _start(stack: ExitStack, model: LoadingOptions, job: JobOptions, *, warm_up: bool) -> ModelPool | Cluster:
    if job.ray is not None:
        with signals.kept_handlers():
            return stack.enter_context(cluster(job.ray, model.arguments(), job.workers))
    return ModelPool(model.arguments(), warm_up=warm_up)


def _stamp(
    profiles: Sequence[Profile], prompts: Prompts, inputs: InputOptions, output: OutputOptions, job: JobOptions
) -> dict[str, Any]:
    """Enough to tell, from any one record, whether a later command is the same job."""
    return {
        "profiles": digest([(profile.name, profile.changed) for profile in profiles]),
        "prompts": digest(prompts.content) if isinstance(prompts, Prompt) else prompts.digest,
        "alternatives": output.alternatives,
        "truncate": inputs.truncate,
        "shard": job.shard,
    }


def _read_progress(progress: Progress, prompts: Prompts, tap: Callable[[Saved], None] | None) -> Progress:
    progress.read(tap or (lambda record: None))
    progress.check_model_names()
    if progress.records:
        progress.check_prompts([prompts] if isinstance(prompts, Prompt) else prompts.preview())
        say(f"resuming after {counted(progress.records, 'record')}, of which {progress.failures} failed")
    return progress


def _remaining(prompts: Prompts, progress: Progress | None) -> Iterator[Prompt]:
    if isinstance(prompts, Prompt):
        return iter([progress.remaining(prompts) if progress else prompts])
    return prompts.changed(progress.remaining) if progress else prompts
