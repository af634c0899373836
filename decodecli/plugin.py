"""What a plug-in needs to define a strategy or a filter. Provisional: it may change between releases."""

from decodecli.core.algorithm import Search, Stage, Strategy
from decodecli.core.branch import Branch
from decodecli.core.job import Job
from decodecli.core.options import Options

__all__ = ["Branch", "Job", "Options", "Search", "Stage", "Strategy"]
