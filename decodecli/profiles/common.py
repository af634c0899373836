"""The keys that every profile takes, whatever its strategy."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from decodecli.decoding.keys import Keys
from decodecli.prompts.prompt import Prompt

Text = Annotated[str, Field(min_length=1)]
IdsInARow = Annotated[list[NonNegativeInt], Field(min_length=1)]

# A text that is scored is given whole, so nothing in a profile may start or end it.
UNBOUND: dict[str, object] = {
    "prefix": None,
    "max_length": None,
    "forced_eos_token_id": None,
    "stop_strings": [],
    "stop_token_ids": [],
}


class About(Keys):
    """Keys that say what a profile is, and what it runs on. They are no part of how it decodes."""

    name: Text | None = Field(None, description="Shown in tables and records. Not inherited.")
    description: str | None = Field(None, description="One line for `decode profile list`. Not inherited.")
    extends: Text | None = Field(None, description="A file (relative to this one) or shipped profile to start from.")
    model: Text | None = Field(None, description="Hub name or folder, used when `--model` is not given.")
    prompt: str | None = Field(None, description="Used when no prompt is given.")
    template: Text | None = Field(None, description="Builds each prompt from `{prompt}` or any field of its record.")


class Common(Keys):
    chat: bool | Literal["auto"] = Field(
        "auto", description="Wrap the prompt in the tokenizer's chat template; auto does so if it has one."
    )
    system: str | None = Field(None, description="The system message. Needs a chat template.")
    tools: list[dict[str, Any]] | None = Field(
        None, description="The JSON schemas of tools, for the chat template. A prompt's own take their place."
    )
    chat_template_kwargs: dict[str, Any] | None = Field(
        None, description="Variables for the chat template, such as `{enable_thinking: false}`. A prompt's own win."
    )
    src_lang: Text | None = Field(None, description="The prompt's language, for NLLB, M2M100 and mBART: `eng_Latn`.")
    tgt_lang: Text | None = Field(None, description="The language that such a translator writes.")
    prefix: str | None = Field(None, description="Text forced as the start of the output.")
    max_new_tokens: int = Field(64, ge=1, le=2**31, description="The most tokens in an output, forced ones included.")
    max_length: int | None = Field(
        None, ge=2, description="The most tokens that the decoder holds: prompt (or start token) and output together."
    )
    forced_eos_token_id: NonNegativeInt | None = Field(
        None, description="Forced as the last token at the length limit."
    )
    stop_strings: list[Text] = Field([], description="Texts that end the output, and are cut from it.")
    stop_token_ids: list[NonNegativeInt | IdsInARow] = Field(
        [], description="Ids that end the output; an inner list is ids in a row."
    )
    skip_special_tokens: bool = Field(
        True, description="Leaves special tokens out of the text; false keeps T5's sentinels and turn markers."
    )
    order: list[Text] = Field(
        [], description="Stages by key, first to last. Other penalties come before them, and other filters after."
    )
    seed: int | None = Field(None, description="Keys every random draw. Unset, each prompt gets a fresh one.")
    num_return_sequences: int = Field(1, ge=1, le=100_000, description="Outputs for each prompt.")

    @property
    def chat_keys(self) -> list[str]:
        """Those that are set, and that only a chat template can honour."""
        asked = {
            "chat": self.chat is True,
            "system": self.system is not None,
            "tools": bool(self.tools),
            "chat_template_kwargs": bool(self.chat_template_kwargs),
        }
        return [key for key, is_set in asked.items() if is_set]

    def prefix_for(self, prompt: Prompt, continued: str | None = None) -> str | None:
        """The prompt's own or else the profile's, after the text of a last message that the output continues."""
        prefix = self.prefix if prompt.prefix is None else prompt.prefix
        if continued:
            return continued + (prefix or "")
        return prefix

    def chat_settings(self, prompt: Prompt) -> dict[str, Any]:
        """The keys for the chat template, with the prompt's own over the profile's."""
        variables = (self.chat_template_kwargs or {}) | (prompt.chat_template_kwargs or {})
        return {
            "tools": self.tools if prompt.tools is None else prompt.tools,
            "chat_template_kwargs": variables or self.chat_template_kwargs,
        }
