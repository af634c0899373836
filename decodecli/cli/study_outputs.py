"""The files that `sweep` and `tune` write beside their records: a study file, and the report in any formats."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import typer

from decodecli import Report
from decodecli.cli.destination import Destination
from decodecli.cli.options.grid import count_work, saved_job
from decodecli.cli.options.inputs import Prompts
from decodecli.cli.options.output import JobOptions, OutputOptions
from decodecli.cli.options.report import ReportOptions
from decodecli.cli.options.study import StudyOptions
from decodecli.cli.report_output import note_unused_axes, report_format, write_report
from decodecli.cli.study_file.reading import StudyFile, study_file_of
from decodecli.cli.study_file.writing import as_study_file
from decodecli.profiles.profile import Profile
from decodecli.records.identity import Runtime


class StudyOutputs(ExitStack):
    """The constructor opens the files, so that a bad path fails before a model is loaded."""

    def __init__(self, context: typer.Context, options: StudyOptions, output: OutputOptions, job: JobOptions) -> None:
        super().__init__()
        self._context = context
        # The run that is being resumed may have written these files already.
        destination = partial(Destination, overwrite=output.overwrite or bool(saved_job(output, job)))
        with ExitStack() as opened:
            self._study_file = options.save_study and opened.enter_context(destination(options.save_study))
            self._reports = [
                (report_format(path), opened.enter_context(destination(path))) for path in options.report or ()
            ]
            self.push(opened.pop_all())

    def save_study(self, cells: Sequence[Profile], seed: int | None, runtimes: Mapping[str, Runtime]) -> dict[str, Any]:
        """Write the study file, if one was asked for. Returns the field with which records name their study file."""
        source = study_file_of(self._context)
        if self._study_file:
            path = self._study_file.path or Path("study.yaml")
            source = StudyFile(path, as_study_file(self._context, path, cells, seed, runtimes))
            self._study_file.write(source.text)
        return {"study": source.stamp} if source else {}

    def check_axes(self, reporting: ReportOptions, records_format: str) -> None:
        note_unused_axes(reporting, [records_format, *(chosen for chosen, _ in self._reports)], "--report")

    def write_reports(self, report: Report) -> None:
        for chosen, destination in self._reports:
            write_report(report, chosen, destination)


def dry_run(
    context: typer.Context,
    options: StudyOptions,
    output: OutputOptions,
    cells: Sequence[Profile],
    prompts: Prompts,
    seed: int | None,
) -> int:
    """Count the work, and write any study file. No model is loaded, so that file gets no revisions."""
    with StudyOutputs(context, replace(options, report=None), output, JobOptions()) as outputs:
        outputs.save_study(cells, seed, {})
    return count_work(cells, prompts)
