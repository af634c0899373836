"""A real server on loopback, in a thread of this process."""

import contextlib
import http.client
import json
import shutil
import threading
import time

import openai
import pytest

from decodecli import EngineThread, Workbench
from decodecli.profiles.resolve import resolve
from decodecli.server import listening
from decodecli.server.profiles import ServedProfiles
from decodecli.server.security import AccessControl
from tests.support import tiny


class Served:
    def __init__(self, bench, port):
        self.bench = bench
        self.port = port
        self.records = []
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key="none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def send(self, body, path="/v1/completions", method="POST", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {"Content-Type": "application/json"} | {name.replace("_", "-"): one for name, one in headers.items()}
        with contextlib.suppress(ConnectionError):  # A body that is too large is refused before it is all sent.
            connection.request(method, path, body if isinstance(body, bytes | None) else json.dumps(body), headers)
        return connection

    def post(self, *arguments, **headers):
        with contextlib.closing(self.send(*arguments, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode(), response.headers

    def reply(self, body):
        """The JSON of a request that must succeed. Its route depends on whether it has messages."""
        status, text, _ = self.post(body, "/v1/chat/completions" if "messages" in body else "/v1/completions")
        assert status == 200, text
        return json.loads(text)


@contextlib.contextmanager
def serving(bench, *profiles, log=None, **access):
    with listening.bind("127.0.0.1", 0) as listener:
        served = Served(bench, listener.getsockname()[1])
        offered = ServedProfiles(bench, "tiny", resolve(profiles) if profiles else [])
        with EngineThread(bench) as engine:
            server = listening.Server(
                engine, offered, AccessControl("127.0.0.1", **access), log or served.records.append
            )
            served.server = server
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                until(lambda: server.started)
                yield served
            finally:
                served.client.close()
                server.handle_exit(0, None)
                thread.join()


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.005)
    raise AssertionError("it did not happen in time")


@pytest.fixture(scope="package")
def chat_model(tmp_path_factory):
    folder = shutil.copytree(tiny.folder("llama"), tmp_path_factory.mktemp("served") / "chat")
    tiny.save_tokenizer(folder, chat_template="{% for one in messages %}w9 {{ one.content }} {% endfor %}w9")
    return folder


@pytest.fixture(scope="package")
def served(chat_model):
    with serving(Workbench(chat_model), "top_k,name=mine,top_k=2") as served:
        yield served


@pytest.fixture(scope="package")
def bench(chat_model):
    return Workbench(chat_model)
