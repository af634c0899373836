from decodecli.prompts.sources import WHOLE as WHOLE  # SHIM
from decodecli.prompts.sources import Shard as Shard
