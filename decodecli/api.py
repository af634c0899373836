"""The names that `decodecli` exports. Only these, and those of `decodecli.plugin`, are public."""

import decodecli.render.notebook  # Importing this registers how results appear in a notebook.
import decodecli.study.judge  # noqa: F401 - Importing this registers the grading rules with the workbench.
from decodecli.decoding.detokenize import Piece
from decodecli.diffing.compare import diff
from decodecli.diffing.result import Comparison, Diff
from decodecli.errors import DecodeError
from decodecli.profiles.catalog import register
from decodecli.records.explanation import Explanation
from decodecli.records.outcomes import Outcomes
from decodecli.records.output import Output, Token, Usage
from decodecli.records.saved import load
from decodecli.study.report import Report
from decodecli.study.study import report
from decodecli.version import VERSION as __version__
from decodecli.workbench.call import Call
from decodecli.workbench.chat_format import ChatFormat
from decodecli.workbench.engine_thread import EngineThread
from decodecli.workbench.partial import Partial
from decodecli.workbench.workbench import Workbench

__all__ = [
    "Call",
    "ChatFormat",
    "Comparison",
    "DecodeError",
    "Diff",
    "EngineThread",
    "Explanation",
    "Outcomes",
    "Output",
    "Partial",
    "Piece",
    "Report",
    "Token",
    "Usage",
    "Workbench",
    "__version__",
    "diff",
    "load",
    "register",
    "report",
]
