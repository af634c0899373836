"""Tool calls, through the real `openai` client."""

import contextlib
import json
import random
import shutil
import string
import subprocess
import sys
from typing import Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest

from decodecli import ChatFormat, Workbench
from decodecli.models.chat import ChatTemplate
from decodecli.server import protocol
from decodecli.server.security import json_levels
from tests.server.conftest import serving
from tests.support import tiny
from tests.support.table import Pieces, markov, table

SPECIAL = ["<end>", "<|call|>", "<|/call|>", "<|mind|>", "<|/mind|>", "<|other|>"]
WORDS = [*SPECIAL, "<tool_call>", "</tool_call>", "<think>", "</think>", "§", "é", *string.printable]
WORDS += ['{"name": "', '", "arguments": ', "weather", "clock", "city", "parameter", "function", '": ']
TURNS = "{% for one in messages %}[{{ one.role }}]{{ one.content }}{% endfor %}§"
WITH_TOOLS = (
    "{# <tool_call> #}{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for one in messages %}[{{ one.role }}]{{ one.content }}{% for call in one.tool_calls %}"
    "{{ call.function.name }}({% for key, value in call.function.arguments.items() %}{{ key }}={{ value }}{% endfor %})"
    "{% endfor %}{% endfor %}§"
)
OWN_FORMAT = {
    "start_anchor": "§",
    "fields": {
        "thinking": {"open": "<|mind|>", "close": "<|/mind|>"},
        "tool_calls": {
            "open_pattern": r"<\|call\|>(?P<name>\w+):",
            "close": "<|/call|>",
            "repeats": True,
            "content": "kv-lines",
            "content_args": {"kv_sep": "="},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<end>"},
    },
}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def named(name):
    return {"type": "function", "function": {"name": name}}


WEATHER = tool("weather", {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}})
CLOCK = named("clock")
QUESTION = [{"role": "user", "content": "q"}]
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
CALL = f"<tool_call>\n{OSLO}\n</tool_call>"
IN_OSLO = ("weather", {"city": "Oslo"})


def model(logits, template, response_template=None, special=SPECIAL):
    codec = Pieces(WORDS, map(WORDS.index, special))
    codec.eos = 0
    if template:
        codec.chat_template = ChatTemplate.from_source(template, {})
        codec.chat_template.response_template = response_template
    return table(logits, eos=(0,), letters=codec, window=4000, cache_size=0)


class Actor:
    """A served model that writes its `script` after the `§` that ends each prompt."""

    def __init__(self):
        self.script = ""

    def __call__(self, ids):
        planned = [*Pieces(WORDS, ()).encode(self.script), 0]
        written = ids[::-1].index(WORDS.index("§")) if WORDS.index("§") in ids else 0
        return 30.0 * np.eye(len(WORDS))[planned[min(written, len(planned) - 1)]]


@pytest.fixture(scope="module")
def acting():
    """Gives a server whose model writes a script. Tests share one server for each kind of tokenizer."""
    actor = Actor()
    servers = {}

    def start(script, template=WITH_TOOLS, response_template=None, special=SPECIAL):
        actor.script = script
        key = str((template, response_template, special))
        if key not in servers:
            servers[key] = stack.enter_context(serving(model(actor, template, response_template, special)))
        return servers[key]

    with contextlib.ExitStack() as stack:
        yield start


def ask(served, *, stream, **fields):
    """The choices of a reply. A stream is put together by the client's own code."""
    asked = {"model": "greedy", "messages": QUESTION, "tools": [WEATHER, CLOCK], "max_tokens": 600} | fields
    if not stream:
        return served.client.chat.completions.create(**asked).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in served.client.chat.completions.create(**asked, stream=True):
        state.handle_chunk(chunk)
        if chunk.choices[0].finish_reason:
            state.current_completion_snapshot.choices[chunk.choices[0].index].decode = chunk.choices[0].decode
    return state.current_completion_snapshot.choices


def calls(choice):
    return [(one.function.name, json.loads(one.function.arguments)) for one in choice.message.tool_calls or ()]


def both_ways(served, **fields):
    """The content, the calls, the finish reason and the notes, which a stream must agree on."""
    found = []
    for stream in (False, True):
        [choice] = ask(served, stream=stream, **fields)
        made = [(one.function.name, one.function.arguments) for one in choice.message.tool_calls or ()]
        thought = choice.message.model_extra.get("reasoning_content")
        found.append((choice.message.content or "", made, choice.finish_reason, choice.decode["notes"], thought))
    assert found[0] == found[1]
    return choice


def has_note(choice, words):
    return any(words in note for note in choice.decode["notes"])


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=4)
    unit: Literal["C", "F"]


class Trip(pydantic.BaseModel):
    stops: list[Place] = pydantic.Field(min_length=1, max_length=2)
    home: Place | None


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    age: int = pydantic.Field(ge=0, le=20)


class Pet(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


SCHEMAS = {
    "trip": Trip.model_json_schema(),
    "pet": Pet.model_json_schema(),
    # This tool gives the name `Place` another meaning, and has a property that is called `$ref`.
    "other": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {"$ref": {"$ref": "#/$defs/Place"}, "same": {"$ref": "#/properties/$ref"}},
        "required": ["$ref", "same"],
        "$defs": {"Place": {"type": "boolean"}},
    },
    "clock": {},
}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]


@pytest.fixture(scope="module", params=[WITH_TOOLS, TURNS, None], ids=["tools", "no tools", "no template"])
def babbler(request):
    chain = markov(len(WORDS), 0)
    chain[:, WORDS.index("]")] += 3  # Lists of calls stay short.
    with serving(model(chain, request.param)) as served:
        yield served


@pytest.mark.parametrize("strategy", ["greedy", "top_k", "top_p", "beam", "contrastive", "stratified"])
def test_a_required_call_is_valid_under_any_strategy_on_any_model(babbler, strategy):
    seen = set()
    for stream, choice in [(False, named("trip")), (True, named("other")), (True, named("pet")), (False, "required")]:
        asked = {"model": strategy, "tools": TOOLS, "tool_choice": choice, "seed": 1, "n": 2, "max_tokens": 3000}
        replies = ask(babbler, stream=stream, **asked)
        assert [(one.finish_reason, one.message.content or None) for one in replies] == [("tool_calls", None)] * 2
        for reply in replies:
            assert choice == "required" or [name for name, _ in calls(reply)] == [choice["function"]["name"]]
            for name, arguments in calls(reply):
                jsonschema.validate(arguments, SCHEMAS[name])
                assert arguments.keys() <= SCHEMAS[name].get("properties", {}).keys()
                seen.add(name)
    assert seen >= {"trip", "other", "pet"}


class Tree(pydantic.BaseModel):
    children: list["Tree"]


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (Tree.model_json_schema(), {"children": [{"children": []}]}),
        ({"properties": {"next": {"$ref": "#"}}}, {"next": {"next": {}}}),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, {"a": 1, "b": 2}),
        ({"properties": {"a": {}}, "required": ["a", "b"]}, {"a": 1, "b": 2}),
        ({"properties": {"a": {"type": "object", "properties": {}}}}, {"a": {"free": 1}}),
        ({"properties": {"a": {}}, "additionalProperties": True}, {"a": '}\\"{é', "b": [{}]}),
    ],
)
def test_the_constraint_allows_what_the_schema_means(acting, schema, arguments):
    served = acting(json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=False))
    assert calls(both_ways(served, tools=[tool("f", schema)], tool_choice=named("f"))) == [("f", arguments)]


def test_required_calls_can_be_several_and_their_arguments_are_streamed(acting):
    served = acting(f'[{OSLO}, {{"name": "clock", "arguments": {{}}}}]')
    choice = both_ways(served, tool_choice="required")
    assert calls(choice) == [IN_OSLO, ("clock", {})]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert [call["id"] for call in served.records[-1].extra["tool_calls"]] == [
        call.id for call in choice.message.tool_calls
    ]
    asked = {"model": "greedy", "messages": QUESTION, "tools": [WEATHER], "tool_choice": "required", "stream": True}
    chunks = [chunk.choices[0].delta for chunk in served.client.chat.completions.create(**asked)]
    assert sum(bool(chunk.tool_calls) for chunk in chunks) > 10
    assert len(calls(both_ways(served, tool_choice="required", parallel_tool_calls=False))) == 1
    only_clock = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    assert {name for name, _ in calls(both_ways(served, tool_choice=only_clock))} == {"clock"}


def test_a_model_that_repeats_a_required_call_is_stopped(acting):
    served = acting("[" + '{"name": "clock", "arguments": {}}, ' * 20)
    [choice] = ask(served, stream=False, tool_choice="required", max_tokens=1000)
    assert (len(calls(choice)), choice.finish_reason) == (protocol.MAX_CALLS, "tool_calls")


@pytest.mark.parametrize(
    ("fields", "content", "arguments"),
    [
        ({"max_tokens": 2}, '{"name": "weather', []),
        ({"max_tokens": 10}, "", ['{"city": "Os']),
    ],
)
def test_a_required_call_that_is_cut_off_says_so(acting, fields, content, arguments):
    served = acting(OSLO)
    choice = both_ways(served, tool_choice=named("weather"), **fields)
    found = [call.function.arguments for call in choice.message.tool_calls or ()]
    assert (choice.finish_reason, choice.message.content or "", found) == ("length", content, arguments)


def test_a_required_call_replaces_the_settings_that_would_break_it(acting):
    served = acting(OSLO)
    others = {"stop": ["}"], "response_format": {"type": "json_object"}, "extra_body": {"skip_special_tokens": False}}
    choice = both_ways(served, tool_choice=named("weather"), **others)
    assert (calls(choice), choice.finish_reason) == ([IN_OSLO], "tool_calls")
    assert (has_note(choice, "stop has no effect"), has_note(choice, "response_format has no effect")) == (True, True)


@pytest.mark.parametrize(
    ("template", "script"),
    [(WITH_TOOLS + "{# <think> #}", "<think>Hm.</think>"), (WITH_TOOLS.replace("§", "<think>§"), "Hm.</think>")],
)
@pytest.mark.parametrize(("choice", "call"), [(named("weather"), OSLO), ("auto", f"\n\n{CALL}")])
def test_a_model_that_thinks_does_so_before_its_call(acting, template, script, choice, call):
    served = acting(script + call, template)
    found = both_ways(served, tool_choice=choice)
    assert (found.message.reasoning_content, found.message.content or None, calls(found)) == ("Hm.", None, [IN_OSLO])


MARKUP = "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n</function>\n"


@pytest.mark.parametrize(
    ("script", "content", "expected"),
    [
        ("It is < 3 <tool.\n", "It is < 3 <tool.\n", []),
        (CALL, "", [IN_OSLO]),
        (
            f'Let me look.\n{CALL}\n<tool_call>{{"name": "clock"}}</tool_call>\n',
            "Let me look.",
            [IN_OSLO, ("clock", {})],
        ),
        (f"<tool_call>{OSLO}", "", [IN_OSLO]),
        (f"<tool_call>[{OSLO}, {OSLO}]</tool_call>", "", [IN_OSLO] * 2),
        ('<tool_call>{"name": "weather", "parameters": "{\\"days\\": 1}"}</tool_call>', "", [("weather", {"days": 1})]),
        (MARKUP + "</tool_call>", "", [("weather", {"city": "12", "days": 3})]),
        (f"<think>{CALL}</think>No.", "No.", []),
        (CALL.replace("Oslo", "<think>a</think>"), "", [("weather", {"city": "<think>a</think>"})]),
    ],
)
@pytest.mark.parametrize("special", [SPECIAL, [*SPECIAL, "<tool_call>", "</tool_call>"]], ids=["text", "special"])
def test_automatic_calls_in_the_common_form(acting, script, content, expected, special):
    served = acting(script, special=special)
    choice = both_ways(served)
    assert (choice.message.content or "", calls(choice), choice.decode["notes"]) == (content, expected, [])
    assert choice.finish_reason == ("tool_calls" if expected else "stop")


@pytest.mark.parametrize(
    "inside",
    [
        *("{'name': 'weather'}", "", "3", '{"arguments": {}}', '{"name": "weather", "city": "Oslo"}'),
        *('{"name": "weather", "arguments": [1]}', '{"name": "weather", "arguments": {"days": NaN}}', "[]"),
    ],
)
def test_a_call_that_cannot_be_read_stays_in_the_content(acting, inside):
    bad = f"<tool_call>{inside}</tool_call>"
    served = acting(f"A {bad} b{CALL}")
    choice = both_ways(served)
    assert served.records[-1].notes == choice.decode["notes"]
    assert (choice.message.content, calls(choice), has_note(choice, "could not")) == (f"A {bad} b", [IN_OSLO], True)


@pytest.mark.parametrize(
    "script",
    [
        '<tool_call><function=weather>{"city": "Oslo"}</function></tool_call>',
        MARKUP + "<function=clock></function></tool_call>",
        MARKUP + MARKUP + "</tool_call>",
        "<tool_call><function=weather><parameter=city>\nOs",
        "<tool_call><function=weather><parameter=city>say </tool_call> here</parameter></function></tool_call>",
    ],
)
def test_markup_that_is_not_one_whole_call_stays_in_the_content(acting, script):
    choice = both_ways(acting(script))
    assert (choice.message.content, calls(choice), has_note(choice, "could not be read")) == (script, [], True)


def test_a_malformed_schema_does_not_fail_an_automatic_call(acting):
    broken = tool("weather", {"type": "object", "properties": {"city": {"anyOf": 3}}})
    choice = both_ways(acting(MARKUP + "</tool_call>"), tools=[broken])
    assert (choice.message.content, has_note(choice, "could not be read")) == (MARKUP + "</tool_call>", True)


@pytest.mark.parametrize("fields", [{"stop_token_ids": [WORDS.index("O")]}, {"min_tokens": 100}, {"ignore_eos": True}])
def test_a_required_call_ends_where_it_is_whole(acting, fields):
    choice = both_ways(acting(OSLO), tool_choice=named("weather"), extra_body=fields)
    assert (calls(choice), choice.finish_reason, has_note(choice, "has no effect")) == ([IN_OSLO], "tool_calls", True)


@pytest.mark.parametrize("script", [CALL, MARKUP])
def test_an_automatic_call_that_is_cut_off_stays_in_the_content(acting, script):
    served = acting(script)
    choice = both_ways(served, max_tokens=12)
    assert (choice.message.content, calls(choice)) == (served.records[-1].text, [])
    assert (choice.finish_reason, has_note(choice, "was cut off")) == ("length", True)


def test_no_text_is_lost_whatever_the_model_writes(acting):
    pieces = ["<tool_call>", "</tool_call>", "<tool", "x", " ", "\n", "{", "<", "x y"]
    chance = random.Random(0)
    for _ in range(30):
        script = "".join(chance.choices(pieces, k=8))
        choice = both_ways(acting(script))
        assert (choice.message.content, calls(choice)) == (script, [])


def test_what_automatic_calls_cannot_promise_is_noted(acting):
    served = acting(CALL * 2)
    single = both_ways(served, parallel_tool_calls=False)
    assert (calls(single), single.message.content, has_note(single, "too many")) == ([IN_OSLO], CALL, True)
    unknown = both_ways(served, tools=[tool("clock", strict=True)])
    assert (calls(unknown), has_note(unknown, "not among"), has_note(unknown, "strict")) == (
        [IN_OSLO] * 2,
        True,
        True,
    )
    assert has_note(both_ways(served, response_format={"type": "json_object"}, max_tokens=2), "no room for a tool")
    served = acting(OSLO, WITH_TOOLS.replace("<tool_call>", ""))
    choice = both_ways(served)
    assert (choice.message.content, has_note(choice, "how its model writes a call")) == (OSLO, True)


@pytest.mark.parametrize("opening", ["", "<|mind|>"])
def test_automatic_calls_in_the_tokenizers_own_format(acting, opening):
    script = "<|mind|>Hm.<|/mind|>One <|other|>moment.<|call|>weather:city=7\ndays=2<|/call|>"
    served = acting(script, WITH_TOOLS + opening, OWN_FORMAT)  # The script starts at `§`, within the prompt.
    choice = both_ways(served)
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "One moment.")
    assert (calls(choice), choice.decode["notes"]) == ([("weather", {"city": "7", "days": 2})], [])


@pytest.mark.parametrize("adds_bos", [False, True], ids=["tokenizer.json", "transformers"])
def test_the_response_template_is_read_from_the_tokenizer(chat_model, tmp_path, adds_bos):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    tiny.edit_json(folder / "tokenizer_config.json", response_template=OWN_FORMAT, add_bos_token=adds_bos)
    bench = Workbench(folder)
    assert type(bench._model.tokenizer).__name__ == ("TransformersTokenizer" if adds_bos else "FileTokenizer")
    assert ChatFormat(bench).response_template == OWN_FORMAT


def test_the_parser_imports_no_torch():
    program = "from decodecli.server.tool_calls import _COMMON_TEMPLATE as t, _response_parser as p; p(t, '', [])"
    subprocess.run([sys.executable, "-c", f"{program}; import sys; assert 'torch' not in sys.modules"], check=True)


def test_an_invalid_response_template_gives_way_to_the_common_form(acting, caplog):
    served = acting(CALL, WITH_TOOLS, {"version": 99})
    assert calls(both_ways(served)) == [IN_OSLO]
    assert "response_template is not used" in caplog.text


@pytest.mark.parametrize(
    ("template", "choice", "is_shown", "is_noted"),
    [(WITH_TOOLS, "none", True, False), (TURNS, "auto", False, True)],
)
def test_without_a_way_to_call_the_answer_is_text(acting, template, choice, is_shown, is_noted):
    served = acting(CALL, template)
    found = both_ways(served, tool_choice=choice)
    assert ("weather" in served.records[-1].extra["rendered_prompt"]) == is_shown
    assert (found.message.content, calls(found), found.finish_reason) == (CALL, [], "stop")
    assert has_note(found, "the answer is text") == is_noted


I_WILL = 'I will use the tool weather with {"city": "Oslo"}.'
AS_TEXT = f"[user]q[assistant]{I_WILL}[user]The tool weather returned: Rain.\n\nAnd?§"


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (WITH_TOOLS, "[user]q[assistant]weather(city=Oslo)[tool]Rain.[user]And?§"),
        (
            TURNS.replace(
                "{% endfor",
                "{% for c in one.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}{% endfor",
            ),
            '[user]q[assistant]weather{"city": "Oslo"}[tool]Rain.[user]And?§',
        ),
        (TURNS, AS_TEXT),
        (WITH_TOOLS.replace("in messages", "in messages if one.role != 'tool'"), AS_TEXT),
        (
            WITH_TOOLS + "{% if messages | length > 3 %}{{ raise_exception('roles must alternate') }}{% endif %}",
            AS_TEXT,
        ),
        (None, f"User: q\n\nAssistant: {I_WILL}\n\nUser: The tool weather returned: Rain.\n\nAnd?\n\nAssistant:"),
    ],
    ids=["mapping", "JSON text", "no calls", "no results", "refuses", "no template"],
)
def test_a_result_reaches_the_model_in_the_next_turn(acting, template, prompt):
    served = acting(OSLO)
    message = ask(served, stream=False, tool_choice=named("weather"))[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": [{"type": "text", "text": "Rain."}]}
    served = acting("", template)
    choice = both_ways(served, messages=[*QUESTION, message, result, {"role": "user", "content": "And?"}])
    record = served.records[-1]
    assert record.extra.get("rendered_prompt", record.prompt).endswith(prompt)
    assert (choice.finish_reason, has_note(choice, "as text")) == ("stop", "returned" in prompt)


def test_arguments_that_are_not_json_still_reach_the_model(acting):
    served = acting("")
    ask(served, stream=False, messages=history('{"city": "Os'))
    expected = r'weather with "{\"city\": \"Os".[user]A tool returned: Rain.' + "\n\nUse this to answer.§"
    assert served.records[-1].extra["rendered_prompt"].endswith(expected)


def test_a_required_call_replaces_a_served_profiles_constraint():
    actor = Actor()
    actor.script = OSLO
    with serving(model(actor, WITH_TOOLS), "greedy,name=mine,regex=a+,prefix=a,stop_strings=[O]") as served:
        assert calls(both_ways(served, model="mine", tool_choice=named("weather"))) == [IN_OSLO]


def test_no_odd_value_in_a_tool_or_a_call_is_a_server_error(acting):
    served = acting(CALL)
    chance = random.Random(0)
    statuses = set()
    for _ in range(150):
        choice = chance.choice(["auto", "none", "required", named("weather")])
        asked = json.loads(json.dumps({"messages": history("{}"), "tools": [WEATHER], "tool_choice": choice}))
        holder = chance.choice([one for level in json_levels(asked) for one in level if one and type(one) is dict])
        holder[chance.choice(list(holder))] = chance.choice([None, True, 1, "", "x", [], [1], [{}], {}, {"a": 1}])
        statuses.add(served.post(asked | {"model": "greedy", "max_tokens": 16}, "/v1/chat/completions")[0])
    assert statuses == {200, 400}


def test_a_template_that_takes_no_tools_gets_them_as_text_for_a_required_call(acting):
    served = acting(OSLO, TURNS)
    choice = both_ways(served, tool_choice=named("weather"))
    prompt = served.records[-1].extra["rendered_prompt"]
    assert (json.dumps(WEATHER["function"]) in prompt, "clock" in prompt) == (True, False)
    assert ["described at the end" in note for note in choice.decode["notes"]] == [True]


def nested(depth):
    return {"properties": {"a": nested(depth - 1)}} if depth else {}


def history(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [*QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Rain."}]


DOUBLING = {f"d{n}": {"allOf": [{"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2}] * 2} for n in range(40)}
DOUBLING["d40"] = {"properties": {"a": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [tool(f"f{number}") for number in range(129)]}, "tools", "limit of 128"),
        ({"tools": [tool("f", description="x" * 70_000)]}, "tools", "longer than 65,536"),
        ({"tools": [tool("f", nested(40))]}, None, "nested more than 64"),
        ({"tools": [tool("f", description="x" * 9000)]}, "messages", "window"),
        ({"tools": [CLOCK, tool("f", {"$ref": "#/$defs/d0", "$defs": DOUBLING})]}, "tools", "'f' cannot be enforced"),
        ({"tools": [tool("f", {"properties": {"a": {"$ref": "#/$defs/No"}}})]}, "tools", "'f' cannot be enforced"),
        ({"tools": [CLOCK, tool("f", {"properties": {"a": {"uniqueItems": True}}})]}, "tools", "uniqueItems"),
        ({"tools": [tool("f", {"properties": 3, "required": 1, "allOf": 2})]}, "tools", "'f' cannot be enforced"),
        ({"messages": history(json.dumps({"a": [0] * 20_000}))}, "messages", "20,000 JSON values"),
        ({"messages": history('{"a":' * 100 + "1" + "}" * 100)}, "messages", "nested more than 64"),
        ({"messages": [*QUESTION, {"role": "assistant", "content": "Hm"}]}, "messages", "cannot follow"),
        ({"messages": [{"content": "q"}]}, "messages", "no role"),
        ({"tools": None}, "tools", "should be a list"),
        ({"tools": [CLOCK, CLOCK]}, "tools", "two tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools", "tools[0] should be"),
        ({"tools": [tool("f", {"type": "array"})]}, "tools", '"type": "object"'),
        ({"tool_choice": named("wether")}, "tool_choice", "did you mean weather?"),
        ({"tool_choice": "any"}, "tool_choice", '"required"'),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls", "true"),
    ],
    ids=range(19),
)
def test_tools_are_checked_and_bounded(acting, fields, param, words):
    asked = {"messages": QUESTION, "tools": [WEATHER], "tool_choice": "required"} | fields
    status, text, _ = acting("").post(asked, "/v1/chat/completions")
    error = json.loads(text)["error"]
    assert (status, error["param"], words in error["message"]) == (400, param, True), error
