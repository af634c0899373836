"""What one request may ask for, and how it is told no. docs/limits.md lists these."""

from typing import Any

MOST_BODY_BYTES = 1 << 20
MOST_SETTING_CHARACTERS = 1 << 16  # Of one key's value, as JSON.
MOST_NEW_TOKENS = 4096
MOST_OUTPUTS = 128  # Prompts times candidates.
MOST_ROWS = 64  # Beams, or contrastive candidates.
MOST_LOGPROBS = 20
MOST_REQUESTS = 256  # Running or waiting.

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Refusal(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self._param = param
        self._code = code

    def to_dict(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": self._code}}
