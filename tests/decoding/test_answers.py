"""What each rule reads in a text. tests/study/test_grading.py has the graders that use the rules."""

import random
import string

import pytest

from decodecli.decoding.answers import RULES, read_rule
from decodecli.decoding.answers.formulas import read_formula
from decodecli.errors import DecodeError

NUMBER, CHOICE, BOXED, EXACT = (RULES[name] for name in ("number", "choice", "boxed", "exact"))
WRAPPINGS = [
    *("{}", "**{}**", "*{}*", "__{}__", "`{}`", "({})", "**({})**", "[{}]", '"{}"', "<b>{}</b>", "\x1b[1;32m{}\x1b[0m"),
    *(
        "${}$",
        r"\({}\)",
        r"\( {} \)",
        r"$\mathbf{{{}}}$",
        r"$\text{{{}}}$",
        r"\boxed{{{}}}",
        r"$\boxed{{\textbf{{({})}}}}$",
    ),
    *(
        r"**$\boxed{{\mathrm{{{}}}}}$**",
        "\n\n\\[\n\\boxed{{{}}}\n\\]",
        "\n$$\n{}\n$$",
        r"$\color{{red}}{{{}}}$",
        r"{{\bf {}}}",
    ),
]
STATEMENTS = [
    *("The answer is {}.", "the answer is {}", "ANSWER: {}", "**Answer:** {}", "**Final Answer**: {}", "Answer:\n{}"),
    *("### Final Answer\n\n{}", "So the correct answer would be {}!", "The answer to the question is {}."),
    *("<answer>{}</answer>", "The final answer is {}. I hope it is correct.", "答案是{}。", "La réponse est {}."),
    *("The answer is: {}", "Answer - {}", '{{"answer": {}}}'),
]


@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_statement_in_any_wrapping_wins_over_mentions(statement):
    for wrapping in WRAPPINGS:
        stated = statement.format(wrapping.format("96"))
        assert NUMBER.find(f"First 3 + 4 = 7.\n{stated}\nThat took 4 steps.") == "96", stated
        stated = statement.format(wrapping.format("C"))
        assert CHOICE.find(f"Consider (A) and (B).\n{stated}\nOption D came close.") == "C", stated


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"\boxed{12\,500}", "12500"),
        (r"\boxed{12{,}500}", "12500"),
        (r"\boxed{\$12,\!500}", "12500"),
        ("12\u202f500 or 12\xa0500 or 12 500", "12500"),
        ("Rs. 1,00,000", "100000"),
        ("24 m^2", "24"),
        (r"It is $24 \text{ cm}^{2}$.", "24"),
        (r"9.8 m s^{-2}", "9.8"),
        ("24 m², or 24 m2", "24"),
        ("It gives 44 g.\nThat is all CO2.", "44"),
        (r"$60^{\circ}$", "60"),
        (r"\boxed{12.5\%}", "12.5"),
        ("5 km/h", "5"),
        ("$5/day", "5"),
        ("2 1/2", "2.5"),
        ("-2 1/2 cups", "-2.5"),
        (r"2\frac{1}{2}", "2.5"),
        ("2½", "2.5"),
        ("2 and 1/2", "2.5"),
        (r"\frac{-3}{4}", "-0.75"),
        (r"-\dfrac34", "-0.75"),
        (r"-\frac{3}{-4}", "0.75"),
        ("3/-4", "-0.75"),
        ("\u22123/4", "-0.75"),
        ("It is \u20134.", "-4"),
        (r"$- 4$", "-4"),
        ("Left:\n- 4", "4"),
        ("Total - 18", "18"),
        ("\uff11\uff12", "12"),
        (r"3 \times 10^{-2}", "0.03"),
        ("3 \xd7 10⁵", "300000"),
        ("$1.5 million", "1500000"),
        ("\x1b[1;31m12\x1b[0m", "12"),
        (r"She earns \boxed{96} dollars over the 4 days.", "96"),
        ("She earns **$96** over the 4 days.", "96"),
        ("#### 72\nThat took 3 steps.", "72"),
        ("#### 1. Add them\nThe sum is 7.", "7"),
        ("#### Step 2\nThe sum is 7.", "7"),
        ("The answer is 5. Wait, no. The answer is 6, as 2 * 3 = 6 and not 5.", "6"),
        ("The answer is 3 + 4 = 7 apples.", "7"),
        ("The answer is 5 apples * 3 = 15.", "15"),
        ("The answer is 15 = 3 * 5.", "15"),
        ("The answer is 7 (since 3 + 4 = 7 and 7 < 9).", "7"),
        ("The answer is, therefore, 96 over 4 days.", "96"),
        ("So **96** is the answer. That took 4 steps.", "96"),
        (r"\boxed{- 4}", "-4"),
        ("The answer is x = -2.", "-2"),
        (r"The answer is $3\sqrt{2} \approx 4.24$.", "4.24"),
        ("The answer is about 5 apples in 3 baskets.", "5"),
        ("The answer is 120 minutes or 2 hours.", "120"),
        ("The answer is 0.5 or 50%.", "0.5"),
        ("The answer is 5, 3 more than before.", "5"),
        (r"\boxed{\textbf{(C)}\ 42}", "42"),
        ("The answer is not 5. It is 6.", "6"),
        ("If the answer is 5, it fails. So it is 6.", "6"),
        ("The answer is 7. To check the answer: 7 * 3 = 21.", "7"),
        ("The answer is 7. This answer is less than 10.", "7"),
        ("Answer: Tom has 16 eggs. He eats 3. So 13 are left.", "13"),
        ("Answer: 16 - 3 = 13 eggs. Then 13 * 2 = 26.", "26"),
        ("Answer:\n1. Take 16.\n2. Halve it to get 8.", "8"),
        ("We add them.\nFinal answer: Tom has 7 eggs.\nCheck: 7 + 3 = 10", "7"),
        (r"Put it in \boxed{}. It is 8.", "8"),
        ("The answer is 3 or 4.", "3, 4"),
        ("The answer is 3-4 days.", "3, 4"),
        ("The answer is between 3 and 4.", "3, 4"),
        (r"\boxed{2, 100}", "2, 100"),
        (r"\boxed{3} or \boxed{4}", "3, 4"),
        (r"With 2 sides, it is \boxed{3\sqrt{2}}.", None),
        (r"With 2 sides, it is \boxed{\pi}.", None),
        ("The answer is 2^5.", None),
        ("The answer is 3 + 4.", None),
        ("It is 3.14 (rounded to 2 decimal places).", "3.14"),
        ("1/0", None),
    ],
)
def test_number(text, answer):
    assert NUMBER.find(text) == answer


@pytest.mark.parametrize(
    "reference",
    [
        *(
            r"3\sqrt{2}",
            "3√2",
            "sqrt(2)",
            r"\sqrt[3]{2}",
            r"2\pi",
            r"\frac{\pi}{2}",
            r"\frac{1}{x}",
            "pi/2",
            "2^{10}",
            "2²",
        ),
        *("x + 1", "x^2", "3x", "1 + 2i", "x - 3", "(3, 4)", "[2, 5)", r"(2, \infty)", "2, 100", "3:30", "52_8", "5!"),
        *(r"0.\overline{3}", r"\log_2 3", r"\sin 30", r"1 \pm 2", "x < 3", "5 apples and 3 pears", "3/4/2020", "1.2.3"),
        *(r"\frac{1}{\sqrt{2}}", r"\frac{x + 1}{2}", r"e^2", r"\binom{5}{2}", r"\begin{pmatrix} 2 \\ 3 \end{pmatrix}"),
    ],
)
def test_number_refuses_a_reference_that_is_not_one_number(reference):
    assert NUMBER.expected(reference) is None


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("The answer is A since it floats.", "A"),
        ("The answer is C. Answer B is wrong because it ignores friction.", "C"),
        ("At first the answer is B, but no.\nANSWER: c", "C"),
        (r"Not A or B. The answer is $\boxed{\textbf{(C)}}$", "C"),
        ("ANSWER: A, C", "A, C"),
        ("ANSWER: AC", "A, C"),
        ("The answers are (c) and (a).", "A, C"),
        ("The answer is A or C.", "A, C"),
        (r"\boxed{A}, \boxed{C}", "A, C"),
        ("C, A", "A, C"),
        ("ANSWER: K", "K"),
        ("z", "Z"),
        ("The answer is C, and B is too small.", "C"),
        ("The answer is A, I think.", "A"),
        ("The answer is B, a gas.", "B"),
        ("That is the answer I got, B.", "B"),
        ("Answer: D) cannot be determined", "D"),
        ("D) cannot be determined", "D"),
        ("Answer: (C) A and B", "C"),
        ("The answer is (C) I and II.", "C"),
        ("ANSWER: A C", "A, C"),
        ("The answer is B) moon\nC) sun is too hot.", "B"),
        ("A\nB\nC\nD", "A, B, C, D"),
        ("A 5 kg mass sinks.", None),
        ("B\r\nA is too small.", "B"),
        ("The answer is B. Actually, I think it's C.", "C"),
        ("The answer is a ferry, so (B).", "B"),
        ("The answer is I think B.", "B"),
        ("Answer: A ferry cannot fly, so it is D.", "D"),
        ("Answer: I don't know.", None),
        ("The answer is 42, which is option C. D is close.", "C"),
        ("The answer is not B.", None),
        ("If the answer is B, it sinks. So it must be C.", "C"),
        ("I thought the answer is B. But C is the correct answer.", "C"),
        ("B looks good, but I'll go with C.", "C"),
        ("A is wrong. B is incorrect. C floats.", "C"),
        ("Option A sinks. Option C is correct. Option D sinks too.", "C"),
        ("Choose the answer:\nA) moon\nB) sun\nC) Mars", None),
        ("A) moon B) sun C) Mars", None),
        ("C. the moon\n\nA is too small.", "C"),
        ("**C**\n\nA) is too small.\nB) is too big.", "C"),
        ("B weighs 5 N in the U.S.", "B"),
        ("I'd say x = 5, i.e. B", "B"),
        ("#### B\nA came close.", "B"),
        ("答案\uff1a\uff22", "B"),
        ("ANSWER: None of them", None),
    ],
)
def test_choice(text, answer):
    assert CHOICE.find(text) == answer


SENTENCES = [
    *("The answer is {} since it floats.", "The answer is {} obviously", "ANSWER: {}", "Answer: {} because it floats."),
    *(
        "Answer: {} oxygen",
        "{} is correct.",
        "{} seems right.",
        "{} floats.",
        "I think {} is best.",
        "I pick {} over it.",
    ),
    *(
        "Option {} fits.",
        "Answer {} is wrong.",
        "{}) the moon",
        "It is not {}.",
        "So it must be {}.",
        "{}",
        "Maybe {} or {}.",
    ),
    *("The answer is {} and {}.", "The answer is {}, not {}.", "{} would be the answer.", "Only {} can float."),
]
PROSE = [
    "A ferry cannot fly.",
    "I doubt that.",
    "Well, I was told so.",
    "It is a gas.",
    "I'm sure.",
    "A 5 kg mass sinks.",
]


def test_choice_treats_all_letters_alike():
    """Renaming the options renames the answer, among sentences that use "A" and "I" as words."""
    rng = random.Random(0)
    answered = 0
    for _ in range(400):
        parts = [*rng.choices(SENTENCES, k=rng.randint(1, 3)), *rng.choices(PROSE, k=rng.randint(0, 2))]
        rng.shuffle(parts)
        template = rng.choice(" \n").join(parts)
        slots = [(rng.randrange(3), rng.choice(WRAPPINGS) if rng.random() < 0.3 else "{}") for _ in range(6)]
        read = []
        # No two of the letters are neighbours, which would make a list of options.
        for letters in ("BDF", "AIC", "IAC", "CIA", "KAI", rng.sample(string.ascii_uppercase[::2], 3)):
            found = CHOICE.extract(template.format(*(wrapping.format(letters[at]) for at, wrapping in slots)))
            picked = found.answer and {letters.index(one) for one in found.answer.split(", ")}
            read.append((picked, found.is_ambiguous))
        assert all(one == read[0] for one in read), (template, slots)
        answered += bool(read[0][0])
    assert answered > 280


@pytest.mark.parametrize(
    ("rule", "text", "reference", "is_right"),
    [
        (NUMBER, "2 1/3", r"\frac{7}{3}", True),
        (NUMBER, "It is 2.", r"3\sqrt{2}", False),
        (CHOICE, "ANSWER: A, C", "A", False),
        (CHOICE, "ANSWER: C and A", "AC", True),
        (BOXED, r"\boxed{\frac{3}{4}}", r"\frac34", True),
        (BOXED, r"\boxed{\dfrac{\pi}{2}}", r"\frac\pi2", True),
        (BOXED, r"\boxed{\frac{\sqrt3}2}", r"\frac{\sqrt{3}}{2}", True),
        (BOXED, r"\boxed{60^{\circ}}", r"60^\circ", True),
        (BOXED, r"\boxed{60°}", r"60^\circ", True),
        (BOXED, r"\boxed{x^{2}}", "$x^2$", True),
        (BOXED, r"\boxed{x^{12}}", "x^12", False),
        (BOXED, r"\boxed{\left( 1,\ 2 \right)}", "(1,2)", True),
        (BOXED, r"\boxed{\mathbf{12\,500}}", r"12,\! 500", True),
        (BOXED, "\\boxed{\u2212 3}", "-3", True),
        (BOXED, r"$\boxed 5$", "5", True),
        (BOXED, r"\boxed{\boxed{5}}", "5", True),
        (BOXED, r"\boxed{2, 100}", "2100", False),
        (BOXED, r"\boxed{2,\ 100}", "2100", False),
        (BOXED, r"\boxed{2, 100}", "2,100", False),
        (BOXED, r"\boxed{2 1/2}", "21/2", False),
        (BOXED, r"\boxed{2 3}", "23", False),
        (BOXED, r"\boxed{z^*}", "z", False),
        (EXACT, "**Oslo**", "Oslo", True),
        (EXACT, "**Oslo.**", "Oslo", True),
        (EXACT, '"*Oslo*".', "Oslo", True),
        (EXACT, "```\nOslo\n```", "Oslo", True),
        (EXACT, "## Oslo", "Oslo", True),
        (EXACT, r"$\boxed{\text{Oslo}}$", "Oslo", True),
        (EXACT, "**New**\xa0York", "New York", True),
        (EXACT, "\u22125", "-5", True),
        (EXACT, "2*3*4", "234", False),
        (EXACT, "a_b_c", "abc", False),
        (EXACT, "C#", "C", False),
        (EXACT, "$5", "5", False),
    ],
)
def test_an_answer_is_compared_with_a_reference(rule, text, reference, is_right):
    assert rule.matches(rule.find(text), rule.expected(reference)) == is_right


@pytest.mark.parametrize(
    ("rule", "text", "is_ambiguous"),
    [
        ("number", "She has 16 eggs and eats 3. So 16 - 3 = 13 are left.", False),
        ("number", r"It is 7, so the answer is \boxed{7} after 3 days.", False),
        ("number", "It is 12 cm \xd7 5 cm", True),
        ("number", "It could be 36 or 42", True),
        ("number", "She earns 96 dollars over 4 days.", True),
        ("number", "The answer is 5. No, the answer is 6.", True),
        ("choice", "A sinks and B melts. The answer is C.", False),
        ("choice", "The answer is B. No.\nANSWER: C", True),
        ("choice", "The answer is B or C.", True),
        ("choice", "Either B or C", True),
        ("boxed", r"\boxed{0.5}, that is, \boxed{\frac12}", False),
        ("boxed", r"\boxed{1} or rather \boxed{2}", True),
        (r"regex:is (\w+)", "It is red, it is red", False),
        (r"regex:is (\w+)", "It is red, it is blue", True),
        ("json", "```json\n1\n```\n```json\n2\n```", True),
    ],
)
def test_a_guess_is_ambiguous(rule, text, is_ambiguous):
    assert read_rule(rule).extract(text).is_ambiguous == is_ambiguous


@pytest.mark.parametrize(
    ("rule", "source"),
    [
        ("number", r"\boxed{96}"),
        ("number", "1,296 eggs"),
        ("number", "1.5 million"),
        ("number", r"\boxed{3\sqrt{2}}"),
        ("choice", "ANSWER: c"),
        ("choice", "(A) fits"),
        ("boxed", r"\boxed{x}"),
        ("regex:x+", "xxx"),
    ],
)
def test_a_passage_is_one_short_line_around_the_answer(rule, source):
    found = read_rule(rule).extract("A ferry left.\n" * 20 + f"Then \x1b[1m{source}\x1b[0m.\n" + "A ferry left.\n" * 20)
    assert f"Then {source}. A" in found.passage
    assert found.passage.startswith("…") and found.passage.endswith("…")
    assert len(found.passage) < 80 and found.passage.isprintable()


HOSTILE = [
    *(
        "1",
        "1,",
        "1 ",
        "1/",
        "1.",
        "-",
        " ",
        "\n",
        "*",
        "_a",
        "`",
        "$",
        "$1 ",
        "{",
        "\\",
        "(",
        "A ",
        "A, ",
        "a",
        "=",
        "1=",
        "<<",
    ),
    *(
        r"\boxed{",
        r"\boxed{1}",
        r"\text{",
        r"\frac{",
        r"\(",
        "answer ",
        "answer is ",
        "answer to ",
        "answer to what is ",
        "1 times ",
        "1 plus 1 is ",
        "1.\n2.\n",
        "#",
        "```",
        "\x1b[",
        "A)\n",
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("opening", ["", "The answer is ", r"\boxed{"])
def test_long_hostile_text_is_read_to_its_end(opening):
    """A pattern that takes quadratic time would need minutes for one of these."""
    for piece in HOSTILE:
        text = opening + piece * (20_000 // len(piece)) + "}\n\nThe answer is \\boxed{(B) 7}"
        found = [NUMBER.find(text), CHOICE.find(text), BOXED.find(text), read_formula(text).answer]
        assert found == ["7", "B", "(B)7", "7"], piece


@pytest.mark.parametrize(
    "pattern",
    [
        "((a{999}){999}){999}",
        "a{4000000000}",
        "(" * 30 + "a" + ")+" * 30,
        "(?x)((a{9 9 9}) {9#\n99})#\n{999,}",
        "(([)]a{999})(?#()){999}",
    ],
)
def test_a_pattern_that_would_expand_hugely_is_never_compiled(pattern, monkeypatch):
    monkeypatch.setattr("regex.compile", None)
    with pytest.raises(DecodeError, match="too large"):
        read_rule(f"regex:{pattern}")


def test_ordinary_repeats_are_allowed():
    pattern = r"regex:((?:\d{1,3}\.){3}\d{1,3})\s+\w+ .{0,100000}[0-9a-f]{32}(?:, \w+)+"
    assert read_rule(pattern).find("at 10.0.0.7 on " + "ab" * 16 + ", ok") == "10.0.0.7"


TOPICS = [
    *("to 6 times 7", "to this 2-step problem", "to how many apples 3 boys have", "to this question", "to 10 - 3"),
    *("for the first 3 boxes", "to 2.5 times 4", 'to "What is 6 times 7?"', "to what is 15% of 80", "to question 3"),
    *("to how many of the 5 boys are 10 years old", "to the question of which number is 3 more than 5"),
    *("to his 3 shares", "to the best 2 of 1,200 tests", "to whether (A) is 5"),
]


@pytest.mark.parametrize("topic", TOPICS)
@pytest.mark.parametrize("cue", ["The answer", "The final answer"])
def test_the_topic_of_a_statement_is_not_its_answer(cue, topic):
    for ending in (".", ", which is 1 more than 95.", " since 4 is wrong."):
        stated = f"{cue} {topic} is 96{ending} That took 4 steps."
        assert (NUMBER.extract(stated)[::2], read_formula(stated).answer) == (("96", False), "96"), stated
    assert CHOICE.find(f"A is wrong. {cue} {topic} is B, unlike C.") == "B"


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("The answer is 6 times 7, which is 42.", "42"),
        ("The answer is 6 times 7 equals 42", "42"),
        ("The answer is 6 times 7 = 42.", "42"),
        ("The answer is 6 multiplied by 7, or 42.", "42"),
        ("The answer is 84 divided by 2, which gives us $42.", "42"),
        ("The answer is 40 apples plus 2 apples, which makes 42 apples in 3 bags.", "42"),
        ("The answer is 50 minus 8, which is 40 plus 2, which is 42.", "42"),
        ("The answer is 50% of 84, which is 42.", "42"),
        ("The answer is 2 more than 40, which is 42.", "42"),
        ("The answer is 6 x 7, which is 42.", "42"),
        ("The answer is **6** Times **7**, i.e. **42**.", "42"),
        ("The answer is 6 times 7, for a total of 42.", "42"),
        ("The answer is 50 take away 8, which is 42.", "42"),
        ("The answer is 3 times as many as 14, which is 42.", "42"),
        ("The answer to how many are left is 42 and the rest is 8.", "42"),
        ("The answer is 3 plus 4 or 8.", None),
        ("The answer is 7 squared, which is 49.", "49"),
        ("The answer is 2 to the power of 5, which equals 32.", "32"),
        ("The final answer to this 2-step problem: 42", "42"),
        ("Answer: 6 times 7 is 42. Then 42 plus 1 is 43.", "43"),
        ("The answer is 42, which is 6 times 7.", "42"),
        ("The answer is 42 times.", "42"),
        ("The answer is 3 times a day for 2 days.", "3"),
        ("The answer is 96 over 4 days, which is 24 a day.", "96"),
        ("The answer is 6 times 7.", None),
        ("The answer is 40 apples plus 2 apples. That took 3 steps.", None),
    ],
)
def test_a_calculation_in_words_gives_its_result(text, answer):
    assert (NUMBER.extract(text)[::2], read_formula(text).answer) == ((answer, False), answer)


@pytest.mark.parametrize(
    ("text", "answer", "is_ambiguous"),
    [
        ("So 6 times 7 is 42.", "42", False),
        ("The answer is 6 * 7, which is 42.", "42", False),
        ("The answer is 50 - 8, which is 42.", "42", False),
        ("The answer is minus 4.", "-4", False),
        ("It falls to negative 4 degrees.", "-4", False),
    ],
)
def test_number_reads_operators_and_signs_in_words(text, answer, is_ambiguous):
    assert NUMBER.extract(text)[::2] == (answer, is_ambiguous)


@pytest.mark.parametrize(
    ("text", "answer", "is_ambiguous"),
    [
        ("She has 42 left.\n\n### Step 3", "42", False),
        ("She has 42 left.\n(3)", "42", True),
        ("1. She has 50.\n2. She has 42 left.\n\n3.", "42", False),
        ("1) She has 42 left.\n2) She is done.\n3) Finally, she", "42", False),
        ("**1.** She has 42 left.\n**2.", "42", False),
        ("1. Add them.\n2. Halve", None, False),
        ("She has 42 left.\n\n3.", "42", True),
        ("She has 5 and eats 2.\n\n3.", "3", True),
        ("5 - 2 = 3.\n\n3.", "3", False),
        ("Of 5, she has this many left:\n3.", "3", False),
        ("She has 6 bags.\n\n42.", "42", False),
        ("3.", "3", False),
    ],
)
def test_the_number_of_an_item_is_no_answer(text, answer, is_ambiguous):
    formula = read_formula(text)
    assert NUMBER.extract(text)[::2] == (formula.answer, formula.is_ambiguous) == (answer, is_ambiguous)
