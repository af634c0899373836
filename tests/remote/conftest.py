"""Mock servers on loopback. They reply as llama.cpp b9222 and Ollama 0.24.0 did, and as vLLM's source says."""

import contextlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest

from decodecli.remote import client
from decodecli.remote.address import API_KEY, API_KEY_HOST

OWNERS = {"llama.cpp": "llamacpp", "vllm": "vllm", "ollama": "library", "openai": "someone"}
GENERATING = ("/v1/chat/completions", "/v1/completions", "/api/chat", "/api/generate")


class Raw(NamedTuple):
    status: int
    body: object = ""
    headers: dict = {}  # noqa: RUF012


def entry(token, logprob=-0.5, **more):
    own = {"token": token, "logprob": logprob, "bytes": list(token.encode()), **more}
    return own | {"top_logprobs": [own, {"token": "other", "logprob": -3.0}]}


def prompt_in(body):
    return body["messages"][-1]["content"] if "messages" in body else body["prompt"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        mock = self.server.mock
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        if body is None and self.command == "POST":  # The client cancelled the request before it sent the body.
            return
        mock.seen.append((self.path, body, dict(self.headers)))
        reply = mock.route(self.path, body, self)
        if reply is None:  # The connection is dropped.
            return
        status, content, headers = reply if isinstance(reply, Raw) else Raw(200, reply)
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *arguments):
        pass


class Mock:
    """`write(body)` gives the output's text. `intercept(body, handler)` may give another reply, or False for none."""

    def __init__(self, engine):
        self.engine = engine
        self.models = ["tiny:latest" if engine == "ollama" else "tiny"]
        self.size = 100
        self.grammar = ""
        self.parameters = 'stop                           "<|im_end|>"\ntypical_p                      0.3'
        self.gives_logprobs = True
        self.write = lambda body: "A grey heron"
        self.intercept = lambda body, handler: False
        self.seen = []
        self.port = 0
        self.start()
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def start(self):
        self._server = _Server(("127.0.0.1", self.port), _Handler)
        self._server.mock = self
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    @property
    def requests(self):
        return [body for path, body, _ in self.seen if path in GENERATING and "_debug_render_only" not in body]

    def route(self, path, body, handler):
        if path == "/v1/models":
            cards = [{"id": one, "owned_by": OWNERS[self.engine], "meta": {"size": self.size}} for one in self.models]
            return {"data": cards}
        rendered = "".join(f"<{one['role']}>{one['content']}" for one in (body or {}).get("messages", ()))
        match self.engine, path:
            case "llama.cpp", "/props":
                return {"chat_template": "{{ messages }}", "build_info": "b9222"}
            case "llama.cpp", "/completion":
                return {"generation_settings": {"grammar": self.grammar}}
            case "llama.cpp", "/apply-template":
                return {"prompt": rendered}
            case "llama.cpp", "/tokenize":
                return {"tokens": [len(word) for word in body["content"].split()]}
            case "ollama", "/api/version":
                return {"version": "0.24.0"}
            case "ollama", "/api/show":
                about = {"parameters": self.parameters, "template": "{{ .Messages }}", "capabilities": ["completion"]}
                return about | {"modelfile": f"FROM sha256-{self.size}", "details": {"quantization_level": "Q8_0"}}
            case "ollama", "/api/chat" if "_debug_render_only" in body:
                return {"_debug_info": {"rendered_template": rendered}}
        if path not in GENERATING:
            return Raw(404, "404 page not found")
        other = self.intercept(body, handler)
        return self.reply(body, self.write(body)) if other is False else other

    def reply(self, body, text):
        words = re.findall(r"\s*\S+", text)
        limit = body.get("n_predict") or body.get("max_tokens") or body.get("options", {}).get("num_predict") or 99
        reason, words = ("length", words[:limit]) if len(words) >= limit else ("stop", words)
        text, count = "".join(words), len(words) + (reason == "stop")
        if self.engine in ("llama.cpp", "vllm") and reason == "stop":
            words.append("" if self.engine == "llama.cpp" else "<|im_end|>")
        ids = [{"id": len(word)} if self.engine == "llama.cpp" else {} for word in words]
        listed = [entry(word, **own) for word, own in zip(words, ids, strict=True)] if self.gives_logprobs else None
        message = {"role": "assistant", "content": text}
        if self.engine == "ollama":
            counts = {
                "eval_count": count,
                "prompt_eval_count": 5,
                "eval_duration": 10**8,
                "prompt_eval_duration": 10**8,
            }
            content = {"message": message} if "messages" in body else {"response": text}
            return content | counts | {"done_reason": reason, "logprobs": listed}
        choice = {"message": message} if "messages" in body else {"text": text}
        choice |= {"finish_reason": reason, "logprobs": listed and {"content": listed}}
        reply = {"choices": [choice], "usage": {"prompt_tokens": 5, "completion_tokens": count}}
        if self.engine == "vllm":
            choice |= {"token_ids": list(map(len, words)), "stop_reason": None}
            reply["prompt_token_ids"] = [7, 8]
        return reply


def answer(message, listed=None, finish_reason="stop", **more):
    """An `intercept` that always gives this chat reply."""
    choice = {"message": message, "finish_reason": finish_reason, "logprobs": listed and {"content": listed}}
    return lambda body, handler: {"choices": [choice], **more}


@pytest.fixture(autouse=True)
def no_key_and_short_waits(monkeypatch):
    monkeypatch.delenv(API_KEY, raising=False)
    monkeypatch.delenv(API_KEY_HOST, raising=False)
    monkeypatch.setattr(client, "BACK_OFF_SECONDS", (0.001, 0.001))


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def serve(engine="llama.cpp"):
            mock = Mock(engine)
            stack.callback(mock.stop)
            return mock

        yield serve


@pytest.fixture
def untouched():
    """The URL of a listener on loopback. The test fails if anything connects to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
