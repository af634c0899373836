"""What `run`, `compare`, `sweep` and `tune` share: the output file, resuming, the models, and writing each output."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, Self

from decodecli import DecodeError, Output
from decodecli.cli import signals
from decodecli.cli.destination import Destination
from decodecli.cli.options.inputs import InputOptions, Prompts, stdin_holds_input
from decodecli.cli.options.model import ModelOptions, ModelsOptions
from decodecli.cli.options.output import JobOptions, OutputOptions
from decodecli.cli.options.server import ServerOptions
from decodecli.cli.terminal import say
from decodecli.cli.writer import PageMaker, Writer
from decodecli.errors import ServerGone, refuse_unused
from decodecli.jobs.cluster import Cluster, cluster
from decodecli.jobs.model_pool import ModelPool
from decodecli.jobs.resume import Progress, digest, whole_records
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.records.saved import Saved
from decodecli.render.page import PageSink
from decodecli.render.parts import counted
from decodecli.render.sinks import Sink

Models = ModelPool | Cluster


class BatchRun(ExitStack):
    """One run of some profiles over some prompts. A command uses it like this:

    with BatchRun(...).open(...) as batch:
        batch.start(...)
        for output in batch.generate(batch.prompts_left(), cells):
            batch.write(output)
    return batch.status
    """

    def __init__(
        self, cells: Sequence[Profile], prompts: Prompts, inputs: InputOptions, output: OutputOptions, job: JobOptions
    ) -> None:
        super().__init__()
        self._cells = cells
        self._prompts = prompts
        self._inputs = inputs
        self._output = output
        self._job = job
        self._progress: Progress | None = None  # What the output file holds already, with `--resume`.
        self._stamp: dict[str, Any] | None = None  # The field `job` of each record, if the run can be resumed.
        self._models: Models | None = None
        self.record_fields: dict[str, Any] = {}  # Further fields for every record.

    def open(
        self, piped_format: str, *, tree: bool = False, picked_seed: int | None = None, match: str | None = None
    ) -> Self:
        """Open the output file, and check it against this command if resuming. No model is loaded yet.

        `piped_format` is the format off a terminal. `picked_seed` is saved, so that `--resume` can find it again.
        """
        output, job = self._output, self._job
        if job.workers and job.ray is None:
            raise DecodeError("--workers needs --ray")
        self._tree = tree
        self._match = match
        with ExitStack() as opened:
            self._destination = opened.enter_context(
                Destination(output.out, overwrite=output.overwrite, resume=job.resume)
            )
            self.format = self._destination.choose_format(output.output_format, piped_format, tree=tree)
            path = self._destination.path if self.format == "jsonl" else None
            if job.resume and (not path or not path.is_file() or output.overwrite):
                raise DecodeError("--resume needs --out FILE.jsonl, and no --overwrite")
            if path:
                identity = self._identity()
                self._stamp = identity | {"seed": picked_seed}
                if job.resume:
                    self._read_progress(Progress(path, self._cells, identity))
            self.push(opened.pop_all())
        return self

    def saved_records(self) -> Iterator[Saved]:
        """The records that an interrupted run has left in the output file."""
        return (record for record, _ in (whole_records(self._progress.path) if self._progress else ()))

    def prompts_left(self) -> Iterator[Prompt]:
        """The prompts, each marked with the outputs that are saved already."""
        if isinstance(self._prompts, Prompt):
            return iter([self._progress.remaining(self._prompts) if self._progress else self._prompts])
        return self._prompts.transform(self._progress.remaining) if self._progress else self._prompts

    def load(self, model: ModelOptions | ModelsOptions, server: ServerOptions, *, isolate: bool = False) -> Models:
        """Load the models, unless that is done already, and check the profiles against them."""
        if self._models is not None:
            return self._models
        servers = server.for_each([model.model] if isinstance(model.model, str) else model.model or ())
        arguments = model.arguments()
        if not servers:
            refuse_unused(vars(server), "a server")
        if all(cell.about.model in servers for cell in self._cells):
            refuse_unused(arguments, "a local model")
        if self._job.ray is None:
            self._models = ModelPool(arguments, warm_up=isolate, servers=servers)
        elif servers:
            raise DecodeError("--ray spreads local models, not a server", "remove it, and set --concurrency")
        else:
            with signals.kept_handlers():
                self._models = self.enter_context(cluster(self._job.ray, arguments, self._job.workers))
        self._models.check(self._cells)
        return self._models

    def use_matched(self, cells: Sequence[Profile], solution: Mapping[str, Any]) -> None:
        """Run the cells that `--match` gave. The solution is saved, so that `--resume` need not solve again."""
        self._cells = cells
        if self._stamp:
            self._stamp |= self._identity() | {"matched": solution}

    def start(
        self,
        model: ModelOptions | ModelsOptions,
        server: ServerOptions,
        view: Callable[..., Sink] | None = None,
        *,
        page: PageMaker = PageSink,
        isolate: bool = False,
        all_run: bool = True,
    ) -> None:
        """Load the models and check the profiles against them. Only then is the output file changed.

        `view` is the class that draws tables, and `page` writes HTML. Without `all_run`, some cells skip some prompts.
        """
        self._isolate = isolate
        models = self.load(model, server, isolate=isolate)

        source = None if isinstance(self._prompts, Prompt) else self._prompts
        counts = {cell.name: cell.outputs for cell in self._cells}
        output = self._output
        self._writer = writer = Writer(
            self._destination, self.format, counts, source, strict=output.strict, full=output.full
        )
        if progress := self._progress:
            progress.check_models(models.runtimes)
            self._destination.keep(progress.size)
            for profile, prompt_id in progress.cut_short:
                writer.notes.count_cut_short(profile, prompt_id)
        if view:
            view = partial(view, usage=lambda: models.usage, full=output.full)
        self.push(self._finish)
        self.enter_context(writer.writing(view, page=page, saved=progress.records if progress else 0, all_run=all_run))

    def generate(self, prompts: Iterable[Prompt], cells: Sequence[Profile]) -> Iterator[Output]:
        options = {"alternatives": self._output.alternatives, "truncate": self._inputs.truncate}
        assert self._models is not None
        outputs = self._models.generate(
            iter(prompts), cells, watch=self._writer.watch, isolate=self._isolate, dead_ends=self._tree, **options
        )
        return self.enter_context(closing(signals.uninterrupted(outputs)))

    def write(self, output: Output) -> Output:
        """Returns the output as it was written."""
        extra = output.extra | {name: value for name, value in self.record_fields.items() if name not in output.extra}
        return self._writer.write(replace(output, extra=extra | ({"job": self._stamp} if self._stamp else {})))

    @property
    def status(self) -> int:
        return 1 if self._progress and self._progress.failures else self._writer.notes.status

    def _identity(self) -> dict[str, Any]:
        """Enough to tell, from any one record, whether a later command is the same job."""
        prompts = self._prompts
        return {
            "profiles": digest([(cell.name, cell.changed) for cell in self._cells]),
            "prompts": digest(prompts.content) if isinstance(prompts, Prompt) else prompts.digest,
            "alternatives": self._output.alternatives,
            "truncate": self._inputs.truncate,
            "shard": self._job.shard,
        } | ({"match": self._match} if self._match else {})

    def _read_progress(self, progress: Progress) -> None:
        self._progress = progress
        progress.read()
        progress.check_model_names()
        if progress.records:
            progress.check_prompts([self._prompts] if isinstance(self._prompts, Prompt) else self._prompts.preview())
            say(f"resuming after {counted(progress.records, 'record')}, of which {progress.failures} failed")

    def _finish(self, _: object, failure: object, __: object) -> None:
        if isinstance(failure, ServerGone) and self._stamp:
            failure.fixes += ("run this command again with --resume once it is back; finished outputs are saved",)
        if failure:
            return
        if self._progress and self._progress.records:
            self._progress.restore_order()
        has_argument = (self._inputs.argument, self._inputs.prompt) != (None, None)
        if self.format == "table" and has_argument and stdin_holds_input():
            say(
                "standard input was left unread; to use it, drop the argument and pass --template 'Summarise: {prompt}'"
            )
