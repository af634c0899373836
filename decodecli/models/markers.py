# SHIM
from decodecli.models.model import opens_turns as opens_turns
