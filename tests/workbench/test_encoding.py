"""The model is fed what the user meant."""

import json

import pytest
import tokenizers
import transformers

from decodecli import DecodeError, Workbench
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.tokenizer import FileTokenizer, TransformersTokenizer
from decodecli.prompts.prompt import Prompt, to_prompt
from tests.support import tiny
from tests.support.command import decode
from tests.support.real import DISTILGPT2, SMOL, real_bench

# Each thing that a template may read leaves a word of its own.
TEMPLATE = """
{% if tools %}w60 {% for tool in tools %}{{ tool.name }} {% endfor %}{% endif %}
{% for m in messages %}
{{ {'system': 'w61', 'user': 'w62', 'assistant': 'w63', 'tool': 'w64'}[m.role] }}
{% if m.reasoning_content %} w59 {{ m.reasoning_content }}{% endif %} {{ m.content }}
{% if 'tool_calls' in m %}{% for call in m.tool_calls %} w58 {{ call.name }}{% endfor %}{% endif %} w65
{% endfor %}
{% if add_generation_prompt %}w63 {% if enable_thinking is false %}w57{% endif %}{% endif %}
"""
CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "w8"}]}
RESULT = {"role": "tool", "content": "w9"}
PARTS = [{"type": "text", "text": "w4"}, {"type": "text", "text": "w5"}]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def words(first, last):
    return " ".join(f"w{number}" for number in range(first, last))


def chat_folder(path, template=TEMPLATE, family="llama"):
    folder = tiny.copy_of(family, path)
    tiny.save_tokenizer(folder, chat_template=template)
    return folder


@pytest.fixture(params=[FileTokenizer, TransformersTokenizer], ids=["file", "transformers"])
def chat(request, tmp_path):
    """Makes a workbench for a template, on each of the two tokenizer paths."""

    def make(template=TEMPLATE, family="llama"):
        folder = chat_folder(tmp_path, template, family)
        if request.param is TransformersTokenizer:
            tiny.edit_json(folder / "tokenizer_config.json", add_prefix_space=True)
        model = tiny.load(folder)
        assert type(model.tokenizer) is request.param
        bench = Workbench(model)
        bench.reference = transformers.AutoTokenizer.from_pretrained(folder)
        return bench

    return make


def one(bench, prompt, **keys):
    [output] = bench.generate([prompt], **{"max_new_tokens": 4, **keys})
    return output


def templated(bench, messages, **variables):
    variables = {"add_generation_prompt": True, **variables}
    return bench.reference.apply_chat_template(messages, **variables)["input_ids"]


def test_chats_give_the_ids_of_apply_chat_template(chat):
    bench = chat()
    variables = {"tools": [{"name": "w8"}], "chat_template_kwargs": {"enable_thinking": False}}
    for messages in (
        [user("w4")],
        [user("w4"), CALL, RESULT],
        [user("w4"), assistant("w5", reasoning="w6", tool_calls=None), user("w7")],
    ):
        expected = templated(bench, messages, tools=variables["tools"], enable_thinking=False)
        assert {60, 57} <= set(expected)
        assert one(bench, Prompt("1", messages=messages), **variables).prompt_ids == expected
        assert one(bench, Prompt("1", messages=messages, **variables)).prompt_ids == expected
        assert one(bench, Prompt("1", messages=messages)).prompt_ids == templated(bench, messages)


def test_a_prompts_own_tools_and_switches_win(chat):
    bench = chat()
    prompt = Prompt("1", "w4", tools=[], chat_template_kwargs={"enable_thinking": True})
    output = one(bench, prompt, tools=[{"name": "w8"}], chat_template_kwargs={"enable_thinking": False})
    assert output.prompt_ids == templated(bench, [user("w4")])


@pytest.mark.parametrize("content", ["m.content", "'' + m.content", "m.content if m.content is string else ''"])
def test_parts_and_null_become_text_for_a_template_that_expects_text(chat, content):
    bench = chat("{% for m in messages %}w62 {{ " + content + " }} {% endfor %}")
    assert one(bench, Prompt("1", messages=[user(PARTS), CALL, RESULT])).prompt_ids == [62, 4, 5, 62, 62, 9]


def test_parts_stay_parts_for_a_template_that_reads_them(chat):
    bench = chat("{% for m in messages %}{% for part in m.content %}w62 {{ part.text }} {% endfor %}{% endfor %}")
    assert one(bench, Prompt("1", messages=[user(PARTS)])).prompt_ids == templated(bench, [user(PARTS)])


def test_what_a_template_never_uses_gets_a_note(chat):
    bench = chat("{% for m in messages %}{{ m.content }}{% endfor %}")
    notes = one(bench, "w4", tools=[{"name": "w8"}], chat_template_kwargs={"enable_thinking": False}).notes
    assert ["never uses enable_thinking" in notes[1], "never uses tools" in notes[2], len(notes)] == [True, True, 3]


def each_message(body):
    return "{% for m in messages %}" + body + " {% endfor %}"


def left_out(output):
    """What the record's one note says that the template left out."""
    [note] = output.notes
    return note.removeprefix("this model's chat template leaves ").removesuffix(" out of the prompt")


DEVELOPER = {"role": "developer", "content": "w7"}
SYSTEM = {"role": "system", "content": "w7"}
NO_TOOLS = each_message("{% if m.role in ['user', 'assistant'] or loop.first %}w62 {{ m.content }}{% endif %}")


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        each_message("{% if m.role in ['system', 'user'] %}{{ m.content }}{% endif %}") + "{# no 'developer' #}",
        each_message("{% if m.role not in ['system', 'user'] %}{{ raise_exception('no') }}{% endif %}{{ m.content }}"),
        each_message("{{ 'w61' if m.role == 'system' else 'w62' }} {{ m.content }}"),
        "{% if messages[0].role != 'system' %}developer {% endif %}" + each_message("{{ m.role }} {{ m.content }}"),
    ],
    ids=["a table", "skips", "raises", "as the user", "prints any role"],
)
def test_a_developer_message_is_a_system_message_to_a_template_that_lacks_the_role(chat, template):
    bench = chat(template)
    output = one(bench, [DEVELOPER, user("w4")])
    assert (output.prompt_ids, output.prompt[0]) == (templated(bench, [SYSTEM, user("w4")]), DEVELOPER)
    assert not [note for note in output.notes if "template" in note]
    assert "system is set too" in one(bench, [DEVELOPER, user("w4")], system="w5").error


def test_a_template_that_knows_the_developer_keeps_the_role(chat):
    bench = chat(TEMPLATE.replace("'tool':", "'developer': 'w56', 'tool':"))
    assert one(bench, [DEVELOPER, user("w4")], system="w5").prompt_ids == [61, 5, 65, 56, 7, 65, 62, 4, 65, 63]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([user("w7"), {"role": "critic", "content": "w7"}], "the text of message 2 (role 'critic')"),
        ([SYSTEM, DEVELOPER, user("w4")], "the text of message 2 (role 'system')"),
        ([user("w9"), assistant("w5"), RESULT], "the text of message 3 (role 'tool')"),
        ([user(PARTS), {"role": "tool", "content": PARTS}], "the text of message 2 (role 'tool')"),
        (
            [user("w4"), *[RESULT] * 5],
            " and ".join(f"the text of message {n} (role 'tool')" for n in "234") + " and 2 more",
        ),
        ([user("w4"), assistant(None, function_call={"name": "w8"}), user("w5")], "message 2's call of 'w8'"),
    ],
)
def test_a_message_that_does_not_reach_the_prompt_gets_a_note(chat, messages, expected):
    assert left_out(one(chat(NO_TOOLS), messages)) == expected


def test_messages_keep_their_numbers_after_a_system_message_that_a_setting_adds(chat):
    output = one(chat(each_message("{{ m.content if m.role == 'user' }}")), [user("w4"), RESULT], system="w5")
    assert left_out(output) == "the system message and the text of message 2 (role 'tool')"


def test_tools_and_calls_that_a_template_names_but_skips_get_a_note(chat):
    calls = each_message("{{ m.content }} {{ m.tool_calls[0].function.name if m.tool_calls }}")
    bench = chat("{% if messages[0].role == 'system' %}{{ tools[0].function.name }} {% endif %}" + calls)
    first, second = ({"type": "function", "function": {"name": name}} for name in ("w8", "w9"))
    messages = [user("w9"), assistant(None, tool_calls=[first, second]), RESULT]
    assert left_out(one(bench, messages, tools=[first])) == "message 2's call of 'w9' and the tool 'w8'"
    assert one(bench, [SYSTEM, user("w4")], tools=[first]).notes == []


def test_a_part_is_not_lost_because_its_text_occurs_elsewhere(chat):
    bench = chat(each_message("{{ m.content if m.content is string else m.content[0].text }}"))
    output = one(bench, [user("w5"), user(PARTS)])
    assert (output.prompt_ids, output.notes) == ([5, 4, 5], [])


def test_a_part_that_a_template_skips_in_either_form_gets_a_note(chat):
    output = one(chat(each_message("{{ m.content[0].text }}")), [user(PARTS)])
    assert (output.prompt_ids, left_out(output)) == ([4], "the text of message 1 (role 'user')")


def test_a_template_may_drop_earlier_thoughts_and_rewrite_text_without_a_note(chat):
    bench = chat(each_message("{{ m.content.split('</think>')[-1] | trim | upper | tojson(ensure_ascii=true) }}"))
    thinking = [assistant("<think>w6</think> w5"), assistant("w5", reasoning="w6"), assistant("<think>w6</think>")]
    notes = one(bench, [user(' "é"\n'), *thinking, user("")]).notes
    assert [note for note in notes if "template" in note] == []


def test_the_thought_of_a_continued_message_is_not_dropped_without_a_note(chat):
    notes = one(chat(NO_TOOLS), [user("w4"), RESULT, assistant("w5", reasoning="w6")]).notes
    assert "message 2 (role 'tool') and the reasoning of the last message" in notes[0]


def test_a_template_that_does_not_compile_is_not_blamed_on_the_messages(chat):
    assert "chat template is not valid Jinja" in one(chat("{% for m in messages %}"), "w4").error


@pytest.mark.parametrize("keys", [{"tools": [{"name": "w8"}]}, {"chat_template_kwargs": {"a": 1}}])
def test_tools_and_switches_need_a_template(keys):
    with pytest.raises(DecodeError, match="no chat template"):
        one(tiny.tiny_bench("llama"), "w4", **keys)
    assert "need a chat template" in one(tiny.tiny_bench("llama"), Prompt("1", "w4", **keys)).error


def test_a_last_message_of_the_assistants_continues_as_a_prefix_does(chat):
    bench = chat()
    output = one(bench, [user("w4"), assistant("w5 w6")])
    prefixed = one(bench, [user("w4")], prefix="w5 w6")
    assert (output.prompt_ids, output.tokens, output.text) == (prefixed.prompt_ids, prefixed.tokens, prefixed.text)
    assert "continues it" in output.notes[0]


def test_a_continued_message_keeps_its_reasoning(chat):
    bench = chat()
    messages = [user("w4"), assistant("w5", reasoning="w6")]
    output = one(bench, Prompt("1", messages=messages))
    expected = templated(bench, messages, add_generation_prompt=False, continue_final_message=True)
    assert output.prompt_ids + output.token_ids[:1] == expected


@pytest.mark.parametrize("template", ["{# nothing #}", "{% for m in messages %} {% endfor %}"])
def test_a_template_that_renders_nothing_fails_in_one_line(tmp_path, template):
    result = decode("run", "w4", "-m", chat_folder(tmp_path, template), "--format", "jsonl")
    assert (result.status, "makes nothing of these messages" in result.records[0]["error"]) == (1, True)


@pytest.mark.parametrize(("side", "kept"), [("left", [37, 38, 39]), ("right", [4, 5, 6])])
def test_only_the_users_text_is_cut(chat, side, kept):
    prompt = to_prompt(words(4, 40), 1, "w50 {prompt} w51")
    output = one(chat(family="gpt2-16"), prompt, system="w52 w53", truncate=side)
    assert output.prompt_ids == [61, 52, 53, 65, 62, 50, *kept, 51, 65, 63]
    assert "from 45 tokens to 12" in output.notes[-1]


@pytest.mark.parametrize(("side", "kept"), [("left", range(33, 40)), ("right", range(4, 11))])
def test_a_short_field_stays_whole_beside_a_long_one(side, kept):
    prompt = to_prompt({"text": words(4, 40), "question": "w41 w42"}, 1, "w50 {text} w51 {question} w52")
    assert one(tiny.tiny_bench("gpt2-16"), prompt, truncate=side).prompt_ids == [50, *kept, 51, 41, 42, 52]


def test_a_chat_loses_its_oldest_exchanges_on_the_left(chat):
    messages = [{"role": "system", "content": "w52"}, *[user("w4"), assistant("w5")] * 4, user("w6 w7")]
    assert one(chat(family="gpt2-16"), messages, truncate="left").prompt_ids == [61, 52, 65, 62, 6, 7, 65, 63]


def test_templates_that_leave_no_room_are_an_error(chat):
    assert "leave none for the text" in one(chat(family="gpt2-16"), "w4", system=words(4, 20), truncate="left").error


@pytest.mark.parametrize(("frame", "expected"), [("$A </s>", [4, 5]), ("<s> $A </s>", [tiny.BOS, 4, 5])])
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_no_eos_closes_a_causal_prompt(tmp_path, family, frame, expected):
    folder = tiny.copy_of(family, tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(frame, None, [("<s>", 1), ("</s>", 2)])
    backend.save(str(folder / "tokenizer.json"))
    plain, spelled = Workbench(folder).generate(["w4 w5", "w4 w5 </s>"], max_new_tokens=1)
    if family == "t5":
        assert (plain.prompt_ids, plain.notes) == ([*expected, tiny.EOS], [])
    else:
        assert (plain.prompt_ids, spelled.prompt_ids) == (expected, [*expected, tiny.EOS])
        assert "ends every text with EOS" in plain.notes[0]


@pytest.mark.parametrize(("template", "noted"), [("<s> {{ messages[0].content }} <s>", True), ("<s> w4", False)])
def test_an_empty_prompt_that_starts_from_a_chat_marker_gets_a_note(chat, template, noted):
    [output] = chat(template).score({"prompt": "", "reference": "w4"})
    assert (output.prompt_ids, "opens a turn" in " ".join(output.notes)) == ([tiny.BOS], noted)


@pytest.mark.parametrize(("marker", "token", "named"), [("</s>", 2, "tokenizer's EOS"), ("<s>", 1, "end of a turn")])
def test_a_chat_ends_with_its_turn_whatever_the_config_says(tmp_path, marker, token, named):
    folder = chat_folder(tmp_path, "{% for m in messages %}{{ m.content }} " + marker + " {% endfor %}")
    tiny.edit_json(folder / "generation_config.json", eos_token_id=0)
    bench = Workbench(folder)
    wanted = {"logit_bias": {token: 100}}
    output = one(bench, "w4", **wanted)
    assert (output.token_ids, output.finish_reason, named in output.notes[1]) == ([token], "eos", True)
    assert bench.explain(output, 1).reproduced
    assert one(bench, "w4", chat=False, **wanted).token_ids == [token] * 4
    assert one(bench, "w4", min_new_tokens=2, **wanted).token_ids.index(token) == 2
    [scored] = bench.score({"prompt": "w4", "reference": "w5"}, eos=True)
    assert scored.token_ids == [5, token]


def test_tools_switches_and_a_continued_message_are_saved_and_replayed(chat):
    bench = chat()
    own = {"tools": [{"name": "w8"}], "chat_template_kwargs": {"enable_thinking": False}}
    output = one(bench, {"messages": [user("w4"), assistant("w5")], **own}, chat_template_kwargs={"other": 1})
    saved = {key: output.settings[key] for key in (*own, "prefix")}
    assert saved == own | {"chat_template_kwargs": {"other": 1, "enable_thinking": False}, "prefix": "w5"}
    assert bench.explain(output, 2).reproduced
    assert bench.branch(output, 2, output.tokens[1].label).token_ids == output.token_ids


def test_a_last_message_that_leaves_no_room_names_both_fixes(chat):
    error = one(chat(), [user("w4"), assistant(words(4, 20))]).error
    assert ["max_new_tokens" in error, "last_message='reference'" in error] == [True, True]


def test_a_text_is_scored_after_a_continued_message(chat):
    bench = chat()
    [continued] = bench.score({"messages": [user("w4"), assistant("w5")], "reference": " w6"})
    [prefixed] = bench.score({"messages": [user("w4")], "prefix": "w5", "reference": " w6"})
    assert (continued.token_ids, continued.tokens) == ([6], prefixed.tokens)


@pytest.mark.real
def test_a_space_at_the_end_gets_a_note():
    pairs = [("The capital of France is ", "Paris"), ("The capital of France is", " Paris"), ("if a:\n    ", "pass")]
    spaced, meant, indented = real_bench(DISTILGPT2).score({"prompt": a, "reference": b} for a, b in pairs)
    assert (spaced.logprob, meant.logprob) == pytest.approx((-17.45, -5.89), abs=0.01)
    assert ("ends in a space" in spaced.notes[0], meant.notes, indented.notes) == (True, [], [])


@pytest.mark.real
def test_a_tokenizer_saved_with_add_eos_token(tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(Checkpoint.find(DISTILGPT2).folder / name)
    source = Checkpoint.find(DISTILGPT2).folder
    transformers.AutoTokenizer.from_pretrained(source, add_eos_token=True).save_pretrained(tmp_path)
    [output] = Workbench(tmp_path).score({"prompt": "The ferry left the", "reference": " harbor"})
    assert (output.logprob, len(output.notes)) == (pytest.approx(-5.06, abs=0.01), 1)


@pytest.mark.real
def test_smol_is_told_how_to_score_plain_text():
    [output] = real_bench(SMOL).score({"prompt": "", "reference": "The ferry left."})
    assert "<|im_start|>" in output.notes[0]
    assert "give '<|endoftext|>' as the prompt" in output.notes[0]


def smol_with(path, **changes):
    for file in Checkpoint.find(SMOL).folder.iterdir():
        if file.name in ("config.json", "generation_config.json"):
            (path / file.name).write_text(json.dumps(json.loads(file.read_text()) | changes))
        else:
            (path / file.name).symlink_to(file)
    return path


@pytest.mark.real
def test_smol_stops_though_its_config_names_another_eos(tmp_path):
    output = one(Workbench(smol_with(tmp_path, eos_token_id=0)), "What is the capital of Peru?", max_new_tokens=40)
    assert (output.text, output.finish_reason) == ("The capital of Peru is Lima.", "eos")
    assert "<|im_end|>" in output.notes[1]


@pytest.mark.real
def test_smol_takes_a_developer_message_in_place_of_its_own_system_message():
    developer, system = (one(real_bench(SMOL), [first, user("Hi")]) for first in (DEVELOPER, SYSTEM))
    assert (developer.prompt_ids, developer.notes) == (system.prompt_ids, [])


@pytest.mark.real
def test_smol_goes_on_with_its_list():
    continued = one(real_bench(SMOL), [user("List three fruits."), assistant("1. Mango\n2.")], max_new_tokens=12)
    prefixed = one(real_bench(SMOL), "List three fruits.", prefix="1. Mango\n2.", max_new_tokens=12)
    assert (continued.prompt_ids, continued.text) == (prefixed.prompt_ids, prefixed.text)


@pytest.mark.real
@pytest.mark.parametrize("side", ["left", "right"])
def test_smols_templates_stay_whole(tmp_path, side):
    model = tiny.load(smol_with(tmp_path, max_position_embeddings=128))
    text = " ".join(f"The ferry {number} left." for number in range(60))
    output = one(Workbench(model), to_prompt(text, 1, 'Summarise: "{prompt}"'), truncate=side)
    fed = "".join(model.tokenizer.spelling(token) for token in output.prompt_ids)
    assert fed.startswith("<|im_start|>system")
    assert 'userĊSummarise:Ġ"' in fed
    assert fed.endswith('"<|im_end|>Ċ<|im_start|>assistantĊ')
    assert 122 <= len(output.prompt_ids) <= 124
