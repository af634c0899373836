"""The first requests to a server, which find its model and its engine."""

from typing import Any

from decodecli.errors import ModelError, Option, suggest
from decodecli.records.saved import listed
from decodecli.remote.address import Engine
from decodecli.remote.api import Api, Json
from decodecli.remote.client import Client, RequestError
from decodecli.remote.ollama import Ollama
from decodecli.remote.openai import LlamaCpp, OpenAI, Vllm

APIS: dict[str, type[Api]] = {api.engine: api for api in (LlamaCpp, Vllm, Ollama, OpenAI)}
_BY_OWNER: dict[str, Engine] = {"llamacpp": "llama.cpp", "vllm": "vllm", "decode": "openai", "openai": "openai"}


async def connect(client: Client, engine: str | None) -> Api:
    """With no `engine`, it is detected. Raises `ModelError` if the server or its model cannot be used."""
    try:
        card = _choose(await _model_cards(client), client.address.model, client.address.base)
        api = APIS[engine or await _detect(client, card)](client, card["id"])
        await api.inspect(card)
    except RequestError as error:
        fixes: tuple[str | Option, ...] = error.fixes or ("check the URL, and that the server is running",)
        raise ModelError(f"cannot use {client.address.base}: {error.cause}", *fixes) from None
    return api


async def _model_cards(client: Client) -> list[Json] | None:
    """The entries of `/v1/models`, or None if the server has no such list and the URL names the model."""
    try:
        reply: Any = await client.send(f"{client.address.base}/models")
    except RequestError as error:
        if error.status in (403, 404, 405) and client.address.model:
            return None
        raise
    cards = reply.get("data") if isinstance(reply, dict) else reply
    cards = cards if isinstance(cards, list) else []
    return [card for card in cards if isinstance(card, dict) and isinstance(card.get("id"), str)]


def _choose(cards: list[Json] | None, name: str | None, base: str) -> Json:
    if cards is None:
        return {"id": name}
    if not cards:
        raise ModelError(f"{base} lists no model", "give the server one")
    names = [card["id"] for card in cards]
    if name is None:
        if len(cards) > 1:
            raise ModelError(f"{base} has several models: {listed(names)}", f"name one, as in {base}#{names[0]}")
        return cards[0]
    for wanted in (name, f"{name}:latest"):  # Ollama lists a model with its tag.
        for card in cards:
            if wanted == card["id"] or (isinstance(card.get("aliases"), list) and wanted in card["aliases"]):
                return card
    # llama.cpp would answer under any name, so a mistake must be caught here.
    raise ModelError(f"{base} has no model {name!r:.80}", suggest(name, names) or f"it has {listed(names)}")


async def _detect(client: Client, card: Json) -> Engine:
    """Most engines sign their models' entries. Ollama gives the model's namespace there, but has routes of its own."""
    if engine := _BY_OWNER.get(str(card.get("owned_by"))):
        return engine
    root = client.address.root
    try:
        version = await client.send(f"{root}/api/version", retries=False)
    except RequestError as error:
        if error.status is None:
            raise
        return "openai"  # A gateway may answer an unknown route with any status.
    if not isinstance(version, dict) or "version" not in version:
        return "openai"
    return "ollama" if "modelfile" in await client.optional(f"{root}/api/show", {"model": card["id"]}) else "openai"
