from decodecli.prompts.prompt import LastMessage as LastMessage  # SHIM
from decodecli.prompts.prompt import with_last_message as with_last_message
