"""Only a flag or a Python argument can make decode contact a server, and the key goes nowhere else."""

import json
from pathlib import Path

import pytest

import decodecli
from decodecli import DecodeError, Workbench
from decodecli.errors import ModelError
from decodecli.jobs.model_pool import ModelPool
from decodecli.profiles.resolve import resolve
from decodecli.remote import server
from decodecli.remote.address import API_KEY, API_KEY_HOST, Address
from tests.remote.conftest import Raw
from tests.server.conftest import serving
from tests.support import tiny
from tests.support.command import decode

KEY = "sk-very-secret"
MODEL_KEYS = ["model", "draft_model", "amateur_model"]


@pytest.mark.parametrize("key", MODEL_KEYS)
@pytest.mark.parametrize("command", ["run", "compare", "sweep", "tune", "score", "serve", "ray"])
def test_a_profile_cannot_name_a_server(write, untouched, command, key):
    write("base.yaml", f"strategy: greedy\n{key}: {untouched}\n")
    profile = "-p", write("mine.yaml", "extends: base.yaml\n")
    arguments = {"serve": ["serve", "--port", 0], "score": ["score", "a", "--text", "b"], "ray": ["run", "a", "--ray"]}
    decode(*arguments.get(command, [command, "a"]), *profile).refused("server")


@pytest.mark.parametrize("key", MODEL_KEYS)
def test_a_grid_or_an_override_cannot_name_a_server_even_beside_one_that_is_given(serve, write, untouched, key):
    grid = write("grid.yaml", f"{key}: ['{untouched}']\n")
    decode("sweep", "a", "-p", "greedy", "--grid", grid).refused("server")
    decode("sweep", "a", "-p", "greedy", "--grid", f"{key}='{untouched}'").refused("server")
    decode("run", "a", "--set", f"{key}={untouched.upper()}").refused("server")
    decode("compare", "a", "-p", "top_p", "-p", f"greedy,{key}={untouched}", "-m", serve().url).refused("server")


def test_a_prompt_file_or_a_python_profile_cannot_name_a_server(write, model, untouched):
    prompts = write("p.jsonl", json.dumps({"prompt": "w4", **dict.fromkeys(MODEL_KEYS, untouched)}))
    assert decode("run", "--prompts", prompts, "-m", model, "--max-new-tokens", 1).status == 0
    bench = tiny.tiny_bench("gpt2")
    [output] = bench.generate("w4", {"strategy": "greedy", "model": untouched}, max_new_tokens=1)
    assert output.runtime["runner"] != "remote"
    for key in MODEL_KEYS[1:]:
        with pytest.raises(DecodeError, match="server"):
            bench.check({"strategy": "greedy", key: untouched})


def test_a_ray_workers_pool_contacts_no_server(untouched):
    with pytest.raises(DecodeError, match="server"):
        ModelPool({}).check(resolve({"strategy": "greedy", "model": untouched}))
    decode("run", "a", "-m", untouched, "--ray").refused("--ray", "--concurrency")


@pytest.mark.parametrize("place", ["server", "runtime.model", "runtime.adapter", "settings.draft_model"])
def test_a_record_cannot_name_a_server(serve, write, model, untouched, place):
    source = serve().url if place == "server" else model
    [record] = decode("run", "w4", "-m", source, "--max-new-tokens", 2, "--format", "jsonl").records
    part, key = ("runtime", "model") if place == "server" else place.split(".")
    record[part][key] = untouched
    path = write("record.jsonl", json.dumps(record) + "\n")
    words = [] if key == "adapter" else ["server"]
    decode("explain", path, "--step", 1).refused(*words)
    decode("run", "--from", path, "--step", 1, "--force", "w5").refused(*words)
    assert (decode("show", path).status, decode("report", path).status) == (0, 0)
    assert decode("run", "w4", "-m", model, "--max-new-tokens", 2, "-o", path, "--resume").status in (0, 2)


def test_a_request_to_our_server_cannot_name_a_server(untouched):
    with serving(tiny.tiny_bench("gpt2")) as served:
        statuses = [served.post({"prompt": "w4", key: untouched})[0] for key in MODEL_KEYS]
    assert statuses == [404, 400, 400]


def test_commands_that_need_whole_distributions_say_so(serve, write, model, untouched):
    assert decode("run", "w4", "-m", model, "--max-new-tokens", 2, "-o", "local.jsonl").status == 0
    for command in (
        ["score", "a", "--text", "b", "-m"],
        ["explore", "a", "-m"],
        ["outcomes", "a", "-m"],
        ["outcomes", "--from", "local.jsonl", "--grade", "exact", "-m"],
        ["serve", "--port", 0, "-m"],
        ["explain", "local.jsonl", "--step", 1, "-m"],
        ["run", "--from", "local.jsonl", "--step", 1, "--force", "w5", "-m"],
        ["report", "local.jsonl", "--judge"],
    ):
        decode(*command, untouched).refused("whole distribution")
    remote, local = Workbench(serve().url), tiny.tiny_bench("gpt2")
    [theirs], [ours] = remote.generate("Hi"), decodecli.load("local.jsonl")
    for call in (
        lambda: remote.score({"prompt": "a", "reference": "b"}),
        lambda: remote.explain(ours, 1),
        lambda: remote.tokenize("a"),
        lambda: remote.outcomes("a"),
        lambda: local.branch(theirs, 1, "w5"),
        lambda: local.distributions(theirs),
        lambda: decodecli.report([ours], judge=remote),
    ):
        with pytest.raises(DecodeError, match="whole distribution"):
            call()


def test_the_key_goes_to_the_server_and_into_no_record_or_message(serve, write, monkeypatch):
    monkeypatch.setenv(API_KEY, f"{KEY}\n")
    mock = serve()
    mock.intercept = lambda body, _: body["temperature"] > 0 and Raw(400, {"error": f"{'x' * 290} {KEY}"})
    result = decode("compare", "Hi", "-p", "greedy", "-p", "top_p", "-m", mock.url, "-o", "out.jsonl")
    assert (result.status, {headers["Authorization"] for *_, headers in mock.seen}) == (1, {f"Bearer {KEY}"})
    assert KEY[:5] not in result.out + result.err + Path("out.jsonl").read_text()
    monkeypatch.setenv(API_KEY, f"{KEY}\nX: y")
    assert KEY not in decode("run", "Hi", "-m", mock.url).refused(API_KEY)


def test_with_two_servers_the_key_needs_an_owner(serve, monkeypatch):
    monkeypatch.setenv(API_KEY, KEY)
    first, second = serve(), serve()
    command = "compare", "Hi", "-p", "greedy", "-m", first.url, "-m", second.url
    decode(*command).refused(API_KEY_HOST)
    assert first.seen == second.seen == []
    monkeypatch.setenv(API_KEY_HOST, f"127.0.0.1:{second.port}")
    assert decode(*command).status == 0
    assert [{"Authorization" in headers for *_, headers in one.seen} for one in (first, second)] == [{False}, {True}]


@pytest.mark.parametrize("form", ["http://me:{key}@{rest}", "http://{rest}?key={key}", "http://me:{key}#x@{rest}"])
def test_a_secret_in_the_url_is_refused_and_not_repeated(untouched, form):
    url = form.format(key=KEY, rest=untouched.removeprefix("http://"))
    for arguments in (["run", "a", "-m", "x", "-m", url], ["sweep", "a", "-m", url, "-m", "x", "--dry-run"]):
        result = decode(*arguments)
        assert (result.status, KEY in result.out + result.err) == (2, False)


@pytest.mark.parametrize("status", [301, 307])
def test_a_redirect_is_not_followed(serve, monkeypatch, untouched, status):
    monkeypatch.setenv(API_KEY, KEY)
    mock = serve()
    mock.intercept = lambda *_: Raw(status, "", {"Location": f"{untouched}/chat/completions"})
    decode("run", "Hi", "-m", mock.url).refused("redirect", status=1)


def test_a_proxy_from_the_environment_gets_no_plain_request(serve, monkeypatch, untouched):
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, untouched)
    assert decode("run", "Hi", "-m", serve().url).status == 0


def test_it_is_said_once_and_before_connecting_that_prompts_leave_the_machine(monkeypatch, caplog):
    async def never_connect(client, engine):
        raise ModelError("not connected")

    monkeypatch.setattr(server, "connect", never_connect)
    server._say_prompts_leave.cache_clear()
    for name in "ab":
        with pytest.raises(DecodeError, match="not connected"):
            Workbench(f"http://models.invalid/v1#{name}", api_key=KEY)
    [note] = caplog.messages
    assert ("leaving this machine for models.invalid" in note, "API key" in note, KEY in note) == (True, True, False)


def test_what_counts_as_loopback():
    hosts = ["localhost", "LOCALHOST:1", "127.9.9.9", "[::1]:80", "localhost.invalid", "127.0.0.1.invalid", "192.0.2.1"]
    assert [Address.parse(f"http://{host}/v1").is_loopback for host in hosts] == [True] * 4 + [False] * 3
