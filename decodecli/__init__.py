"""A workbench for decoding strategies. Only the names exported here are public."""

from decodecli.errors import DecodeError
from decodecli.records.output import Output
from decodecli.version import VERSION as __version__
from decodecli.workbench.workbench import Workbench

__all__ = ["DecodeError", "Output", "Workbench", "__version__"]
