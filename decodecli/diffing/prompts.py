"""The prompts that `diff` uses when it is given none, and the chats and texts that test templates and tokenizers."""

from typing import Any

Record = dict[str, Any]  # A prompt as a prompt file holds it.


def _tool(name: str, description: str, **arguments: str) -> Record:
    properties = {key: {"type": "string", "description": text} for key, text in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _chat(*turns: str, system: str | None = None, **fields: Any) -> Record:
    """The turns alternate between the user and the assistant."""
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    return {"messages": [{"role": "system", "content": system}, *messages] if system else messages, **fields}


_TOOLS = [_tool("get_weather", "Get the weather in a city.", city="The city's name.")]
_THINKING: Record = {"chat_template_kwargs": {"enable_thinking": True}}
_NOT_THINKING: Record = {"chat_template_kwargs": {"enable_thinking": False}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}

# The kinds are mixed, so that a small `tokens` still reaches most of them.
CHATS: dict[str, Record] = {
    "tides": _chat("Why are there two tides a day?"),
    "python": _chat("Write a Python function that merges two sorted lists."),
    "tutor": _chat("What is inflation?", system="You are a patient tutor."),
    "weather": _chat("Do I need an umbrella in Lisbon?", tools=_TOOLS, **_NOT_THINKING),
    "train": _chat("A train covers 150 km in 100 minutes. What is its speed in km/h?", **_THINKING),
    "french": _chat("Explique pourquoi le pain lève."),
    "garden": _chat("Name a herb.", "Basil.", "How do I grow it indoors?"),
    "spaces": _chat("Tidy this list:\n\n\t1.  eggs \r\n\t2.   flour\u00a0\n"),
    "story": _chat("Begin a story about a lighthouse keeper.", **_NOT_THINKING),
    "chinese": _chat("请介绍一下长江。"),
    "sql": _chat("Write SQL for the five customers with the most orders."),
    "ages": _chat("Ana is twice as old as Ben. Their ages add up to 36. How old is each?", **_THINKING),
    "letter": _chat("Ask my landlord to repair the heating.", system="You write short, polite emails."),
    "russian": _chat("Расскажи, почему зимой холодно."),
    "json": _chat("Describe a bicycle as a JSON object with four fields.", **_NOT_THINKING),
    "forecast": _chat("Look up the weather in Nairobi.", system="Use a tool if one helps.", tools=_TOOLS),
    "vaccines": _chat("How does a vaccine work?"),
    "bug": _chat("Find the bug:\n\n```c\nfor (i = 0; i <= n; i++)\n    sum += a[i];\n```"),
    "trip": _chat("I have two days in Rome.", "What do you enjoy?", "Food and ruins. Plan it.", system="Be concrete."),
    "spanish": _chat("¿Cómo se prepara una tortilla de patatas?"),
    "prime": _chat("Is 221 a prime number? Show your steps.", **_THINKING),
    "poem": _chat("Write a poem about the first snow."),
    "arabic": _chat("ما هي فوائد القراءة؟"),
    "shell": _chat("How do I find the largest files under a folder in Linux?", **_NOT_THINKING),
    "printing": _chat("What did the printing press change in Europe?"),
    "japanese": _chat("おいしいお茶の入れ方を教えてください。"),
    "table": _chat("Compare cats and dogs as pets in a Markdown table."),
    "recursion": _chat("What is recursion?", "A function that calls itself.", "Show an example in JavaScript."),
    "emoji": _chat("Plan a party from these: 🎂🎈👩‍🚀"),
    "hindi": _chat("मानसून क्या है?"),
    "sleep": _chat("Give me three tips for better sleep.", system="Answer with a numbered list."),
    "german": _chat("Translate into German, and explain the word order: I know that she has left."),
}

# For a model without a chat template.
OPENINGS: dict[str, str] = {
    "tides": "There are two tides a day because",
    "python": "def merge_sorted(left, right):\n",
    "news": "The city council voted on Tuesday to",
    "french": "Le pain lève parce que",
    "train": "Question: A train covers 150 km in 100 minutes. What is its speed?\nAnswer:",
    "spaces": "Shopping list:\n\n\t1.  eggs \r\n\t2.   flour\n",
    "story": "The lighthouse keeper had not seen a ship for",
    "chinese": "长江是中国",
    "sql": "-- The five customers with the most orders\nSELECT",
    "letter": "Dear Ms Okafor,\n\nI am writing to",
    "russian": "Зимой холодно, потому что",
    "json": '{"name": "bicycle", "wheels": 2,',
    "vaccines": "A vaccine works by",
    "c": "#include <stdio.h>\n\nint main(void) {\n",
    "dialogue": '"Where were you last night?" she asked.\n\n"',
    "spanish": "Para preparar una tortilla de patatas,",
    "proof": "Theorem. There are infinitely many primes.\nProof.",
    "arabic": "من فوائد القراءة",
    "printing": "The printing press changed Europe in three ways. First,",
    "japanese": "おいしいお茶を入れるには、",
    "table": "| Planet | Moons |\n|---|---|\n| Earth | 1 |\n",
    "review": "I bought this kettle last month 🙂 and",
    "hindi": "मानसून एक",
    "recipe": "Lentil soup\n\nIngredients:\n-",
}

# Each tests one feature of a chat template with as little text as it can. The key completes "the prompt for".
TEMPLATE_PROBES: dict[str, Record] = {
    "a question": _chat("Hi"),
    "a system message": _chat("Hi", system="Be brief."),
    "several turns": _chat("Hi", "Hello.", "Why?"),
    "several turns with a system message": _chat("Hi", "Hello.", "Why?", system="Be brief."),
    "spaces around a message": _chat(" Hi \n", "\nHello. ", "\tWhy?\n\n"),
    "other scripts": _chat('<é> & "长" 🙂'),
    "tools": _chat("Hi", tools=_TOOLS),
    "a tool's result": {
        "messages": [
            {"role": "user", "content": "Is it cold in Oslo?"},
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": _CALL["id"], "name": "get_weather", "content": "-3 C"},
        ],
        "tools": _TOOLS,
    },
    "thinking turned on": _chat("Hi", **_THINKING),
    "thinking turned off": _chat("Hi", **_NOT_THINKING),
    "an earlier thought": _chat("Hi", "<think>\nGreet them.\n</think>\n\nHello.", "Why?"),
}

# Pre-tokenizers differ in how they split these. All are in Unicode's composed form, since llama.cpp never normalises.
TOKENIZER_PROBES = [
    "Hello",
    "I'm sure they'll say it's JO'S, and we've agreed.",
    "one  two   three    four \n five\n\n\nsix\r\nseven\t\teight ",
    "no\u00a0break, zero\u200bwidth, wide\u3000space",
    "1 12 123 1234 1234567 3.14159 1,000,000 2024-02-29 x86_64",
    "if (a[i] != b->c) {\n        return f(x)**2;  // ok?!\n}\n",
    "camelCaseName snake_case_name HTTPServer https://example.org/a?b=c#d",
    "Ça coûte 5 €, señor — naïve Straße…",
    "Привет, мир. Καλημέρα. שלום. مرحبا.",
    "你好世界。こんにちは。안녕하세요. नमस्ते สวัสดี",
    "🙂 👩‍🚀 🇳🇴 ∑x² ≤ ½",
]
