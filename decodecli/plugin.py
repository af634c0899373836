"""The names that a plug-in needs to define a stage, a method or a strategy. docs/plugins.md describes them."""

from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job, Search
from decodecli.decoding.keys import Column
from decodecli.decoding.method import Method
from decodecli.decoding.options import Options
from decodecli.decoding.rules import Context
from decodecli.decoding.stage import Stage
from decodecli.decoding.strategy import Strategy

__all__ = ["Branch", "Column", "Context", "Job", "Method", "Options", "Search", "Stage", "Strategy"]
