"""The names that `decodecli` exports. Only these, and those of `decodecli.plugin`, are public."""

import decodecli.render.notebook  # noqa: F401 - It registers how results appear in a notebook.
from decodecli.errors import DecodeError
from decodecli.profiles.catalog import register
from decodecli.records.explanation import Explanation
from decodecli.records.loading import load
from decodecli.records.output import Output
from decodecli.records.usage import Usage
from decodecli.study.report import Report
from decodecli.study.study import report
from decodecli.version import VERSION as __version__
from decodecli.workbench.call import Call
from decodecli.workbench.partial import Partial
from decodecli.workbench.workbench import Workbench

__all__ = [
    "Call",
    "DecodeError",
    "Explanation",
    "Output",
    "Partial",
    "Report",
    "Usage",
    "Workbench",
    "__version__",
    "load",
    "register",
    "report",
]
