import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import key_table
from tests.surface import flags

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def shell(command, folder):
    script = f'set -eo pipefail; PATH="{Path(sys.executable).parent}:$PATH"\n{command}'
    done = subprocess.run(["bash", "-c", script], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, (command, done.stderr)
    return done.stdout


def test_the_key_tables_are_current():
    assert key_table.PAGE.read_text("utf-8") == key_table.page(), "run make docs"


def mentions(text, flag):
    return bool(re.search(rf"(?<![\w-]){re.escape(flag)}(?![\w-])", text))


def test_a_flag_is_not_found_inside_a_word_or_another_flag():
    texts = "top-p", "--top-p", "--plugin", "`-p, --profile`"
    assert [mentions(text, "-p") for text in texts] == [False, False, False, True]
    assert not mentions("--input-format", "--input")


def test_every_flag_is_documented():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert [flag for flag in flags() if not mentions(manual, flag.split()[-1])] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
    for name, anchor in re.findall(r"\]\(((?:\w|/)*\.md|)#([^)]+)", page.read_text("utf-8")):
        titles = re.findall(r"^#+ (.*)", (page.parent / (name or page.name)).read_text("utf-8"), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], name


@pytest.mark.real
def test_the_commands_and_program_in_the_readme_run(tmp_path):
    lines = [line for block in blocks(PAGES[0], "sh") for line in block.replace("\\\n", "").splitlines()]
    commands = [line for line in lines if line and not line.startswith(("make ", "pip ", ". ", "#"))]
    assert len(commands) > 8
    for command in commands:
        shell(command, tmp_path)
    [program] = blocks(PAGES[0], "python")
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout


def test_the_architecture_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    files = [str(path) for folder in ("decodecli", "tests") for path in (ROOT / folder).rglob("*.py")]
    assert len(named) > 30
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


@pytest.mark.real
@pytest.mark.parametrize("program", blocks(ROOT / "docs/python.md", "python"), ids=len)
def test_the_programs_of_the_python_page_run(program):
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout


@pytest.mark.real
def test_the_plug_in_tutorial_can_be_typed_along_with(tmp_path):
    page = ROOT / "docs/plugins.md"
    for source in blocks(page, "python"):
        (tmp_path / source.split()[1]).write_text(source)  # The first line is a comment with the file's name.
    margin, watermark, relevance, new_lines, smc = (shell(block, tmp_path) for block in blocks(page, "sh"))
    assert ('"retries"' in new_lines, json.loads(new_lines)["text"].count("Again.\n")) == (True, 1)
    assert ["margin" in margin, "z score" in watermark, "baseline" in relevance, "smc" in smc] == [True] * 4


@pytest.mark.real
def test_the_guide_shows_what_its_commands_print(tmp_path):
    for block in blocks(ROOT / "docs/guide.md", "console"):
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n|\n)*)", block, re.MULTILINE):
            printed = shell(f"export COLUMNS=110; {command}", tmp_path).split()
            words = [word for word in shown.split() if word != "⋮" and not re.search(r"\d\.\d|\d{4}", word)]
            rest = iter(printed)  # figures may differ in their last digit between machines
            assert [word for word in words if word not in rest] == [], command
