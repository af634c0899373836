import json
import math
import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

import decodecli
from decodecli import DecodeError, Diff
from decodecli.cli import guard, live
from decodecli.cli.destination import Destination, format_by_suffix
from decodecli.cli.options.inputs import DatasetOptions, InputOptions, read_prompts, refuse_file_options
from decodecli.cli.options.output import FileOptions
from decodecli.cli.options.profiles import profile_option
from decodecli.cli.options.server import ServerOptions
from decodecli.cli.terminal import say
from decodecli.cli.typer_app import option
from decodecli.diffing.compare import DEFAULT_TOKENS
from decodecli.diffing.inputs import WRITING_PROFILE
from decodecli.diffing.result import FAULTS
from decodecli.errors import needs_extra
from decodecli.models.devices import Dtype
from decodecli.models.loading import RunnerChoice
from decodecli.profiles.resolve import from_mapping, resolve
from decodecli.prompts.formats import InputFormat
from decodecli.records.identity import is_url
from decodecli.remote.address import Address
from decodecli.render import diff_page, diff_view, plots
from decodecli.render.safe import json_line
from decodecli.study.grading import GRADE_NAMES, GRADE_TIMEOUT

DiffFormat = Literal["auto", "table", "json", "jsonl", "html", "pdf", "svg", "png"]

_ENDINGS = {f".{name}": name for name in ("json", "jsonl", "html", *plots.FIGURE_FORMATS)} | {".txt": "table"}


def diff(
    reference: Annotated[
        str, typer.Argument(metavar="REFERENCE", help="The original: a Hub name, folder or GGUF file.")
    ],
    candidates: Annotated[list[str], typer.Argument(metavar="CANDIDATE...", help="Anything that --model takes.")],
    file: FileOptions,
    server: ServerOptions,
    dataset: DatasetOptions,
    prompts: Annotated[
        list[str] | None, option("Input", "Your own prompts, in place of the built-in ones.", metavar="FILE")
    ] = None,
    input_format: Annotated[
        InputFormat | None, option("Input", "The format of --prompts. Default: its ending.", metavar="FORMAT")
    ] = None,
    field: Annotated[
        list[str] | None, option("Input", "Rename a field, as in reference=Answer.", metavar="NAME=SOURCE")
    ] = None,
    profile: Annotated[str | None, profile_option("The sampler that you use.")] = None,
    request: Annotated[
        Path | None, option("Decoding", "Test a server with your application's own request.", metavar="FILE.json")
    ] = None,
    tokens: Annotated[
        int, option("Decoding", f"How many tokens to compare. Default: {DEFAULT_TOKENS:,}.", min=1, metavar="N")
    ] = DEFAULT_TOKENS,
    seed: Annotated[int | None, option("Decoding", "Random seed. Default: 0.", min=0, metavar="N")] = None,
    grade: Annotated[
        str | None, option("Grading", f"Compare accuracy too. Rules: {', '.join(GRADE_NAMES)}.", metavar="RULE")
    ] = None,
    grade_timeout: Annotated[
        float, option("Grading", "The time that a grading command may take.", metavar="SECONDS")
    ] = GRADE_TIMEOUT,
    check: Annotated[
        bool, option("Report", "Exit with status 1 if the template, tokenizer, stops or sampler differ.", "--check")
    ] = False,
    max_kl: Annotated[float | None, option("Report", "With --check, also fail above this KL.", metavar="NATS")] = None,
    output_format: Annotated[
        DiffFormat,
        option("Output", "table, json, jsonl or html. Figures: pdf, svg or png.", "--format", metavar="FORMAT"),
    ] = "auto",
    save: Annotated[
        Path | None, option("Output", "Save the worst tokens' records, for explain and explore.", metavar="FILE.jsonl")
    ] = None,
    full: Annotated[
        bool, option("Output", "Show every check of every candidate, and whole examples.", "--full")
    ] = False,
    revision: Annotated[str | None, option("Model", "The reference's branch, tag or commit on the Hub.")] = None,
    trust_remote_code: Annotated[
        bool, option("Model", "Run code that comes with a model.", "--trust-remote-code")
    ] = False,
    device: Annotated[
        str, option("Model", "cpu, cuda, cuda:N or mps. Default: the best one.", metavar="NAME")
    ] = "auto",
    dtype: Annotated[Dtype, option("Model", "The type that the candidates run in.", metavar="TYPE")] = "auto",
    runner: Annotated[RunnerChoice, option("Model", "The runner of the candidates.", metavar="NAME")] = "auto",
) -> int:
    """Find why an exported model behaves differently from its original.

    Examples:
        decode diff ./my-model my-model-Q4_K_M.gguf
        decode diff ./my-model *.gguf --prompts q.jsonl --grade number -o diff.html
        decode diff ./my-model http://localhost:8080/v1 --request request.json
    """
    for url in filter(is_url, (reference, *candidates)):
        Address.parse(url)  # A URL that holds a secret is refused before any message can quote it.
    if max_kl is not None and not (check and 0 <= max_kl < math.inf):
        raise DecodeError("--max-kl is a limit for --check", "give both, with a finite limit of at least 0")
    inputs = InputOptions(prompts=prompts, input_format=input_format, field=field, **vars(dataset))
    if prompts is None:
        refuse_file_options(inputs)
    if save and save.suffix.lower() != ".jsonl":
        raise DecodeError("--save writes records as JSON Lines", "end the file's name with .jsonl")
    guard.protect_models([reference, *candidates])
    guard.protect(*filter(None, [request]))
    chosen = format_by_suffix(file.out, _ENDINGS, "diff cannot write") if output_format == "auto" else output_format
    if chosen in plots.FIGURE_FORMATS or (chosen == "html" and len(candidates) > 1):
        needs_extra("matplotlib", "metrics")
    [cell] = resolve([profile or WRITING_PROFILE], from_mapping({} if seed is None else {"seed": seed}, "--seed"))
    source = read_prompts(inputs, [cell]) if prompts else None

    with (
        Destination(file.out, overwrite=file.overwrite) as destination,
        Destination(save, overwrite=file.overwrite) as records_file,
    ):
        if chosen in ("pdf", "png") and destination.is_terminal:
            raise DecodeError(f"a terminal cannot show {chosen}", f"pass --out FILE.{chosen}")
        total = tokens * sum(not is_url(one) for one in candidates)
        with live.progress_bar(total or None, None, "tokens") as bar:
            shown = 0

            def advance(done: int, total: int) -> None:
                nonlocal shown
                for _ in range(shown, done):
                    bar.advance()
                shown = done

            found = decodecli.diff(
                reference,
                candidates,
                prompts=source,
                profile=cell if profile else None,
                grade=grade,
                grade_timeout=grade_timeout,
                request=request,
                tokens=tokens,
                seed=seed,
                device=device,
                dtype=dtype,
                runner=runner,
                revision=revision,
                trust_remote_code=trust_remote_code,
                progress=advance,
                **vars(server),
            )
        if save:
            _save(found, save, records_file)
        _write(found, chosen, destination, full=full)

    for one in found if check else ():
        if unchecked := [name for name in one.unchecked if name in FAULTS]:
            say(f"--check does not cover what could not be checked for {one.candidate}: {', '.join(unchecked)}")
    failed = [one for one in found if check and one.failures(max_kl)]
    for one in failed:
        say(f"{one.candidate} fails the check: {', and '.join(one.failures(max_kl))}", "error")
    return 1 if failed else 0


def _write(found: Diff, chosen: str, destination: Destination, *, full: bool) -> None:
    if chosen == "table":
        diff_view.show(destination.console(), found, full=full)
    elif chosen == "json":
        destination.write(json.dumps(found.to_dict(), indent=2) + "\n")
    elif chosen == "jsonl":
        destination.write("".join(f"{json_line(one)}\n" for one in found.to_dict()))
    elif chosen == "html":
        destination.write(diff_page.as_page(found))
    else:
        destination.write_bytes(diff_page.as_figure(found, chosen))


def _save(found: Diff, path: Path, destination: Destination) -> None:
    worst = [(token, one.label) for one in found if one.measured for token in one.measured.worst]
    if not worst:
        say(f"{path} was not written, since no token's KL was above 0 or could be measured")
        return
    destination.write("".join(f"{json_line(record.to_dict())}\n" for record in found.records))
    token, label = max(worst, key=lambda pair: pair[0].kl)
    command = ["decode", "explain", str(path), "--id", token.id, "-p", label, "--step", str(token.step)]
    say(f"to see the worst token, run: {shlex.join(command)}")
