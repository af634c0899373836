"""What a plug-in needs to define a strategy or a filter. Provisional: it may change between releases."""

from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job
from decodecli.decoding.options import Options
from decodecli.decoding.stage import Stage
from decodecli.decoding.strategy import Search, Strategy

__all__ = ["Branch", "Job", "Options", "Search", "Stage", "Strategy"]
