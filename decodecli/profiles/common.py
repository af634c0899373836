"""The keys that every profile takes, whatever its strategy."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from decodecli.decoding.keys import Keys
from decodecli.prompts.prompt import Prompt

Text = Annotated[str, Field(min_length=1)]
IdsInARow = Annotated[list[NonNegativeInt], Field(min_length=1)]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

NEUTRAL = {"name": "score", "strategy": "sample"}  # The profile under which `score` removes no token.

# These keys build the prompt, and have no effect on any later token.
PROMPT_KEYS = {"template", "chat", "system", "tools", "chat_template_kwargs", "src_lang", "tgt_lang"}
# A branch is one output that has already begun, so it cannot change the prompt or the number of outputs.
FIXED_IN_A_BRANCH = {*PROMPT_KEYS, "prefix", "num_return_sequences", "select", "keep"}

# A scored text is given whole, so the keys that would start or end an output are reset to these values.
IGNORED_IN_SCORING: dict[str, object] = {
    "prefix": None,
    "max_length": None,
    "forced_eos_token_id": None,
    "stop_strings": [],
    "stop_token_ids": [],
}


class About(Keys):
    """The keys that describe a profile and name its model and prompt. They do not affect how it decodes."""

    name: Text | None = Field(None, description="The name in tables and records. It is not inherited.")
    description: str | None = Field(None, description="One line for `decode profile list`. It is not inherited.")
    extends: Text | None = Field(
        None, description="The profile to inherit from: a shipped name, or a path relative to this file."
    )
    model: Text | None = Field(None, description="A Hub name or a folder, used when `--model` is not given.")
    prompt: str | None = Field(None, description="The prompt to use when none is given.")
    template: Text | None = Field(
        None, description="Builds each prompt, by filling in `{prompt}` or any `{field}` of the input."
    )


class Common(Keys):
    chat: bool | Literal["auto"] = Field(
        "auto", description="Whether to apply the chat template. With auto, it is applied if the model has one."
    )
    system: str | None = Field(None, description="The system message. It needs a chat template.")
    tools: list[dict[str, Any]] | None = Field(
        None, description="The JSON schemas of tools, for the chat template. A prompt's own tools replace them."
    )
    chat_template_kwargs: dict[str, Any] | None = Field(
        None,
        description="Variables for the chat template, such as `{enable_thinking: false}`. A prompt may override them.",
    )
    src_lang: Text | None = Field(
        None, description="The prompt's language, such as `eng_Latn`, for NLLB, M2M100 and mBART."
    )
    tgt_lang: Text | None = Field(None, description="The output's language, for NLLB, M2M100 and mBART.")
    prefix: str | None = Field(None, description="Text forced as the start of the output.")
    max_new_tokens: int = Field(64, ge=1, le=2**31, description="The most tokens in an output.")
    max_length: int | None = Field(
        None,
        ge=2,
        description="The most tokens in the prompt and the output together. An encoder's input does not count.",
    )
    forced_eos_token_id: NonNegativeInt | None = Field(
        None, description="A token id to force as the last token when the length limit is reached."
    )
    stop_strings: list[Text] = Field([], description="The output ends at the first of these texts, which is left out.")
    stop_token_ids: list[NonNegativeInt | IdsInARow] = Field(
        [], description="Token ids that end the output. An inner list is a sequence of ids."
    )
    skip_special_tokens: bool = Field(
        True, description="Leaves special tokens out of the text; false keeps T5's sentinels and turn markers."
    )
    order: list[Text] = Field(
        [],
        description="Stages to run in this order, such as `[min_p, temperature]`. Other penalties run before them, "
        "and other filters after.",
    )
    seed: int | None = Field(None, description="Random seed. Without one, each prompt gets a fresh seed.")
    num_return_sequences: int = Field(1, ge=1, le=100_000, description="The number of outputs for each prompt.")

    @property
    def stop_sequences(self) -> list[list[int]]:
        return [ids if isinstance(ids, list) else [ids] for ids in self.stop_token_ids]

    @property
    def chat_keys(self) -> list[str]:
        """The keys that are set and that need a chat template."""
        asked = {
            "chat": self.chat is True,
            "system": self.system is not None,
            "tools": bool(self.tools),
            "chat_template_kwargs": bool(self.chat_template_kwargs),
        }
        return [key for key, is_set in asked.items() if is_set]

    def prefix_for(self, prompt: Prompt, continued: str | None = None) -> str | None:
        """The output's first text: a `continued` message, and then the prompt's prefix or else the profile's."""
        prefix = self.prefix if prompt.prefix is None else prompt.prefix
        if continued:
            return continued + (prefix or "")
        return prefix

    def chat_settings(self, prompt: Prompt) -> dict[str, Any]:
        """The keys for the chat template, where the prompt's own values override the profile's."""
        variables = (self.chat_template_kwargs or {}) | (prompt.chat_template_kwargs or {})
        return {
            "tools": self.tools if prompt.tools is None else prompt.tools,
            "chat_template_kwargs": variables or self.chat_template_kwargs,
        }
