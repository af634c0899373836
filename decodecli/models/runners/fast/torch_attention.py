# SHIM
import sys

from decodecli.models.runners.fast import torch_ops

sys.modules[__name__] = torch_ops
