"""The course that `run`, `compare` and `sweep` share."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal

from decodecli.cli import signals
from decodecli.cli.delivery import Delivery, load_workbench, model_name
from decodecli.cli.destination import Destination
from decodecli.cli.inputs import Prompts, read_prompts, stdin_holds_input
from decodecli.cli.options.inputs import InputOptions
from decodecli.cli.options.jobs import JobOptions
from decodecli.cli.options.model import ModelOptions
from decodecli.cli.options.output import OutputOptions
from decodecli.cli.terminal import say
from decodecli.errors import DecodeError
from decodecli.jobs.cluster import cluster
from decodecli.jobs.resume import Progress, digest
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.records.output import Output, Totals
from decodecli.records.saved import Saved
from decodecli.render.compare_view import CompareView
from decodecli.render.parts import counted
from decodecli.render.run_view import RunView
from decodecli.render.sinks import Sink

_PIPED_FORMAT = {"run": "text", "compare": "table", "sweep": "jsonl"}


@dataclass
class Decoding:
    profiles: Sequence[Profile]
    model: ModelOptions
    inputs: InputOptions
    output: OutputOptions
    job: JobOptions
    command: Literal["run", "compare", "sweep"]
    isolate: bool = False
    tree: bool = False
    seed: int | None = None  # one that a sweep picked, for `--resume` to find
    tap: Callable[[Saved], None] | None = None  # is shown every record, saved or new
    format: str = "auto"

    def run(self) -> int:
        """Returns the exit status."""
        if self.job.workers and self.job.ray is None:
            raise DecodeError("--workers needs --ray")
        name = model_name(self.model, self.profiles)
        prompts = read_prompts(self.inputs, self.profiles, self.job.shard)
        with ExitStack() as stack:
            out, resume = self.output.out, self.job.resume
            destination = stack.enter_context(Destination(out, overwrite=self.output.overwrite, resume=resume))
            self.format = destination.choose_format(
                self.output.output_format, _PIPED_FORMAT[self.command], tree=self.tree
            )
            stamp = self._stamp(prompts) if destination.path and self.format == "jsonl" else None
            progress = self._progress(destination, stamp, prompts, name) if resume else None

            delivery = Delivery(destination, self.format, prompts, {one.name: one.outputs for one in self.profiles})
            if progress:
                delivery.saved = progress.records
                prompts = (
                    progress.remaining(prompts) if isinstance(prompts, Prompt) else prompts.changed(progress.remaining)
                )
            waiting = iter([prompts]) if isinstance(prompts, Prompt) else prompts
            outputs, runtime, totals = self._start(stack, name, waiting, delivery)
            if progress:
                progress.check_model(runtime)
                destination.keep(progress.size)
            status = delivery.deliver(
                outputs, self._view(delivery, totals), prepare=lambda one: self._prepare(one, stamp)
            )
            if progress and progress.records:
                progress.restore_order()

        if (
            self.format == "table"
            and (self.inputs.argument, self.inputs.prompt) != (None, None)
            and stdin_holds_input()
        ):
            say(
                "standard input was left unread; to use it, drop the argument and pass --template 'Summarise: {prompt}'"
            )
        return status or int(bool(progress and progress.failures))

    def _start(
        self, stack: ExitStack, name: str, prompts: Iterator[Prompt], delivery: Delivery
    ) -> tuple[Generator[Output], dict[str, Any], Callable[[], Totals]]:
        options: dict[str, Any] = {"alternatives": self.output.alternatives, "truncate": self.inputs.truncate}
        options |= {"isolate": self.isolate, "_traced": self.tree}
        if self.job.ray is not None:
            with signals.kept_handlers():
                spread = stack.enter_context(
                    cluster(self.job.ray, vars(self.model) | {"model": name}, self.job.workers)
                )
            outputs = spread.generate(prompts, self.profiles, **options)
            return outputs, spread.runtime, lambda: delivery.totals(spread.load_seconds, spread.counts)
        bench = load_workbench(self.model, name)
        if self.isolate:  # or the first profile would pay for warming the model up
            list(bench.generate([[0]], {"strategy": "greedy", "max_new_tokens": 2}))
            bench._counts.passes = bench._counts.rows = 0
        outputs = bench.generate(prompts, self.profiles, _watch=delivery.watch, **options)
        return outputs, bench._model.runtime, lambda: delivery.totals(bench._model.load_seconds, bench._counts)

    def _view(self, delivery: Delivery, totals: Callable[[], Totals]) -> Sink | None:
        layout, many = (delivery.console, sum(delivery.outputs_of.values()), totals), delivery.source is not None
        if self.command == "compare" or self.tree:
            return CompareView(*layout, many=many, full=self.output.full, isolated=self.isolate, tree=self.tree)
        return RunView(*layout, many=many, full=self.output.full) if self.command == "run" else None

    def _stamp(self, prompts: Prompts) -> dict[str, Any]:
        """Enough to tell, from any one record, whether a later command is the same job."""
        return {
            "profiles": digest([(one.name, one.changed) for one in self.profiles]),
            "prompts": digest(prompts.content) if isinstance(prompts, Prompt) else prompts.digest,
            "alternatives": self.output.alternatives,
            "truncate": self.inputs.truncate,
            "shard": self.job.shard,
        }

    def _prepare(self, output: Output, stamp: dict[str, Any] | None) -> Output:
        if stamp:
            output = replace(output, extra=output.extra | {"job": stamp | {"seed": self.seed}})
        if self.tap:
            self.tap(Saved(f"prompt {output.id}", output.to_dict()))
        return output

    def _progress(
        self, destination: Destination, stamp: dict[str, Any] | None, prompts: Prompts, model: str
    ) -> Progress:
        if not stamp or not destination.path or not destination.path.is_file() or self.output.overwrite:
            raise DecodeError("--resume needs --out FILE.jsonl, and no --overwrite")
        progress = Progress(destination.path, self.profiles, stamp)
        progress.read(self.tap or (lambda record: None))
        progress.check_model({"model": model})
        if progress.records:
            progress.check_prompts([prompts] if isinstance(prompts, Prompt) else prompts.preview())
            say(f"resuming after {counted(progress.records, 'record')}, of which {progress.failures} failed")
        return progress
