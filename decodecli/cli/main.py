"""The entry point. It imports nothing slow until its handler for Ctrl-C is in place."""

import os
import signal
import sys
import warnings


def main() -> None:
    _leave_at_once_on_signals()
    _quiet_libraries()
    from decodecli.cli.app import app, run_command
    from decodecli.cli.signals import install_handlers

    if "_DECODE_COMPLETE" in os.environ:
        app(prog_name="decode")
    try:
        install_handlers()
        status = run_command(sys.argv[1:])
        _leave_at_once_on_signals()
    except KeyboardInterrupt:
        status = 130
    try:
        sys.stdout.flush()
    except OSError:
        status = status or 141
    if status > 128:
        os._exit(status)  # A normal exit would wait for the threads of a download.
    sys.exit(status)


def _leave_at_once_on_signals() -> None:
    """Use this while there is nothing to save. A KeyboardInterrupt inside an import can turn into another error."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: os._exit(128 + received))


def _quiet_libraries() -> None:
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
