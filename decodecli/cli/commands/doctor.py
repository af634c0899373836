import importlib.metadata
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated

import typer

from decodecli import Workbench, __version__
from decodecli.errors import first_line
from decodecli.models.devices import choose_device
from decodecli.models.kernel import CPU_BACKEND, default_threads
from decodecli.profiles.files import MAIN_FILES

if TYPE_CHECKING:
    from decodecli.models.tiny_models import TinyModel

# How far a log-probability may differ from the CPU's float32 value. A wrong mask or position errs by far more.
_TOLERANCES = {"float32": 0.005, "float16": 0.05, "bfloat16": 0.25}
_PROMPTS = [list(range(5, 12)), list(range(40, 75))]  # The lengths differ, so that padding is tested.
# Some attention kernels change their method beyond 1,024 keys. One strategy is enough to check that.
_LONG_PROMPT = list(range(100, 1140))
_TOKENS = 16
_COLUMNS = ("model", "runner", "dtype", "back end", "largest error", "tokens/s", "result")


def doctor(
    device: Annotated[str, typer.Option(help="auto (cuda, then mps, then cpu), cpu, cuda, cuda:N or mps.")] = "auto",
) -> int:
    """Check that a device gives the same results as the CPU.

    Examples:
        decode doctor
        decode doctor --device mps > report.md
    """
    device = choose_device(device)
    from decodecli.models import tiny_models

    libraries = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "numpy"))
    print(f"- decode {__version__}, Python {platform.python_version()}, {libraries}")
    print(f"- {platform.platform()}; {CPU_BACKEND}, {default_threads()} threads")
    print(f"- device: {tiny_models.device_name(device)}\n")
    _print_row(*_COLUMNS)
    _print_row(*["---"] * len(_COLUMNS))
    failures = 0
    for family in tiny_models.SIZES:
        with tempfile.TemporaryDirectory() as folder:
            for row in _checks(tiny_models.TinyModel(family, Path(folder)), folder, device):
                _print_row(family, *row)
                failures += row[-1] != "ok"
    print(f"\n{failures} of the checks failed." if failures else "\nEvery check passed.")
    return 1 if failures else 0


def _checks(reference: "TinyModel", folder: str, device: str) -> Iterator[tuple[str, ...]]:
    for runner in ("fast", "generic"):
        for dtype, tolerance in _TOLERANCES.items():
            if runner == "fast" and (reference.family == "lfm2" or (reference.family, dtype) == ("t5", "float16")):
                continue  # Hybrid models, and T5 in float16, are left to the generic runner.
            try:
                bench = Workbench(folder, device=device, dtype=dtype, runner=runner, cache_size=0)
                yield runner, dtype, bench.runtime["backend"], *_measured(bench, reference, tolerance)
            except Exception as error:  # Whatever a device does wrong belongs in the report.
                yield runner, dtype, "", "", "", f"failed: {first_line(error)}"


def _measured(bench: Workbench, reference: "TinyModel", tolerance: float) -> tuple[str, str, str]:
    """The error, speed and verdict. The CPU scores the device's own tokens, so a flipped near tie does not fail."""
    list(bench.generate(_PROMPTS, MAIN_FILES, max_new_tokens=2))  # A device's first pass is slow.
    started = perf_counter()
    outputs = list(bench.generate(_PROMPTS, MAIN_FILES, seed=0, min_new_tokens=_TOKENS, max_new_tokens=_TOKENS))
    speed = len(outputs) * _TOKENS / (perf_counter() - started)
    if not reference.is_encoder_decoder:
        outputs += bench.generate([_LONG_PROMPT], "beam", min_new_tokens=4, max_new_tokens=4)

    errors: dict[str, float] = {}
    for output in outputs:
        if output.error:
            return "", "", f"failed: {output.profile}: {output.error}"
        expected = reference.logprobs(output.prompt_ids, output.token_ids)
        error = max(abs(token.logprob - own) for token, own in zip(output.tokens, expected, strict=True))
        errors[output.profile] = max(error, errors.get(output.profile, 0))
    wrong = [profile for profile, error in errors.items() if error > tolerance]
    return f"{max(errors.values()):.1e}", f"{speed:,.0f}", f"wrong: {', '.join(wrong)}" if wrong else "ok"


def _print_row(*cells: str) -> None:
    print("|", " | ".join(cell.replace("|", "/") for cell in cells), "|", flush=True)
