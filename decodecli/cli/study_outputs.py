"""The files that `sweep` and `tune` write beside their records: a study file, and the report in any formats."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from decodecli import DecodeError, Report
from decodecli.cli.destination import Destination
from decodecli.cli.options.grid import saved_job
from decodecli.cli.options.model import ModelsOptions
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
        self._output = output
        self._saved_job = saved_job(output, job)
        self.names: list[str] = []  # The files' paths from the records' folder, which the records keep for `--resume`.
        with ExitStack() as opened:
            self._study_file = options.save_study and opened.enter_context(self._open(options.save_study))
            self._reports = [(_format(path), opened.enter_context(self._open(path))) for path in options.report or ()]
            self.push(opened.pop_all())

    def _open(self, path: Path) -> Destination:
        """A resumed job replaces the files that it named when it began, and no others."""
        self.names.append(os.path.relpath(path, (self._output.out or path).parent))
        is_own = self.names[-1] in self._saved_job.get("files", ())
        if self._saved_job and not is_own and os.path.lexists(path):
            raise DecodeError(f"{path} exists, and the job did not begin with it", "delete it", "choose another file")
        return Destination(path, overwrite=self._output.overwrite or is_own)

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


def _format(path: Path) -> str:
    try:
        return report_format(path)
    except DecodeError as error:  # The other fix is `--format`, which here is about the records.
        raise DecodeError(error.cause, error.fixes[0]) from None


def dry_run(
    context: typer.Context,
    options: StudyOptions,
    output: OutputOptions,
    model: ModelsOptions,
    cells: Sequence[Profile],
    seed: int | None,
) -> None:
    """Check the options that only a run would use, and write any study file, which gets no revisions."""
    model.arguments()
    for path in options.report or ():
        _format(path)
    with StudyOutputs(context, replace(options, report=None), output, JobOptions()) as outputs:
        outputs.save_study(cells, seed, {})
