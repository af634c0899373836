"""Pages in a browser, in a window of 1,280 pixels and on a phone."""

from pathlib import Path

import pytest

from tests.render.reports import BASELINE, LONG, cell, crowded, lines, samplers
from tests.support import exports
from tests.support.browser import opened
from tests.support.command import decode

WINDOW = {"width": 1280, "height": 700}
PHONE = {"width": 390, "height": 700}
SMALLEST_TEXT = """all => Math.min(...all.filter(text => text.checkVisibility() && text.getBoundingClientRect().width)
    .map(text => parseFloat(getComputedStyle(text).fontSize) * text.ownerSVGElement.getScreenCTM().a))"""


@pytest.fixture
def report(write):
    def page(records, *flags):
        assert decode("report", write("r.jsonl", lines(records)), *flags, "-o", "page.html").status == 0
        return Path("page.html")

    return page


def check_fits(page):
    """Nothing is clipped in a window. On a phone only a table scrolls, within its own box, and figures are legible."""
    page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
    for size in (WINDOW, PHONE):
        page.set_viewport_size(size)
        assert page.evaluate("document.documentElement.scrollWidth") == size["width"]
        assert page.locator(".chart text").evaluate_all(SMALLEST_TEXT) >= 10
        if size is WINDOW:
            excess = page.locator(".scroll").evaluate_all("all => all.map(one => one.scrollWidth - one.clientWidth)")
            assert set(excess) == {0}


def check_links_land_below_the_header(page, link, target):
    for size in (WINDOW, PHONE):
        page.set_viewport_size(size)
        link.click()
        header = page.locator("header").bounding_box()
        assert max(header["y"] + header["height"], 0) - 1 <= page.locator(target).bounding_box()["y"] < size["height"]
        assert page.evaluate("document.documentElement.scrollWidth") == size["width"]


def column(table, place):
    return table.locator(f"tr:not(:first-child) > :nth-child({place})").all_text_contents()


def test_a_crowded_report_fits_and_loses_no_column(report):
    flags = "--grade", "number", "--baseline", BASELINE, "--by", "topic", "--wrong"
    with opened(report(crowded(), *flags, "--metrics", "accuracy,words,perplexity,tokens/s,rows/prompt")) as page:
        titles = page.locator("main > .scroll button").all_text_contents()
        assert (titles.count("change"), titles.count("rows/prompt"), titles.count("profile") > 1) == (5, 1, True)
        check_fits(page)
        check_links_land_below_the_header(page, page.locator('table a[href="#profile-3"]').first, "#profile-3")


def test_all_metrics_and_a_very_long_name_fit(report):
    with opened(report(cell("W" * 200) + cell("b", 9), "--metrics", "all", "--baseline", "b")) as page:
        check_fits(page)


def test_the_other_pages_fit(model, write):
    shared = f"w4 {'w5' * 80}", "-m", model, "--max-new-tokens", 3, "-o", "page.html", "--overwrite"
    profile = write("p.yaml", f"strategy: sample\nname: {LONG * 4}\nstop_strings: [{'x' * 200}]")
    for command in (["compare", "-p", profile, "-p", "beam"], ["outcomes", "-p", profile, "--budget", 20]):
        assert decode(*command, *shared).status == 0
        with opened(Path("page.html")) as page:
            check_fits(page)


def test_the_page_of_a_diff_fits(tmp_path, write):
    copies = [exports.copy(tmp_path / f"{LONG}_{n}") for n in range(3)]
    assert decode("diff", *copies, "--tokens", 40, "-o", "page.html").status == 0
    with opened(Path("page.html")) as page:
        assert page.locator(".chart svg:visible").count() == 1
        check_fits(page)
        check_links_land_below_the_header(page, page.locator("table a").first, "[id='0']")


def test_tables_sort_by_number_with_a_click_or_a_key(report):
    records = [*samplers(), {"profile": "unscored", "text": "a b c"}, *cell("lost", logprob=-12)]
    with opened(report(records, "--metrics", "words,mean_logprob"), viewport=WINDOW) as page:
        table = page.locator("table").first
        first = column(table, 1)
        table.get_by_role("button", name="words").click()
        assert column(table, 2)[:5] == ["12.0", "11.0", "10.0", "9.0", "8.0"]

        table.get_by_role("button", name="mean logprob").focus()
        page.keyboard.press("Enter")
        assert (column(table, 4)[0], column(table, 4)[-3:]) == ("-0.67", ["-4.00", "-12.00", ""])
        page.keyboard.press("Space")
        assert (column(table, 4)[:2], column(table, 4)[-2:]) == (["-12.00", "-4.00"], ["-0.67", ""])
        assert table.locator("[aria-sort=ascending]").all_text_contents() == ["mean logprob"]
        page.keyboard.press("Enter")
        assert (column(table, 1), table.locator("[aria-sort]").count()) == (first, 0)

        table.get_by_role("button", name="profile").click()
        values = [name.removesuffix(" ★").partition("=")[2] for name in column(table, 1)]
        assert values == ["", "", "0.02", "0.1", "0", "5", "20", "0.5", "0.9", "0.95", ""]


def test_a_baselines_line_stays_under_its_prompt_when_sorted(report):
    texts = {"a": [1, 1, 1], "b": [7, 5, 6]}
    records = [{"profile": name, "text": str(text), "reference": 1} for name in texts for text in texts[name]]
    with opened(report(records, "--grade", "number", "--baseline", "a", "--wrong")) as page:
        page.get_by_text("b against a").click()
        table = page.locator("details table").last
        table.get_by_role("button", name="answer").click()
        assert list(zip(column(table, 1), column(table, 4), strict=True))[1:4] == [("", "1"), ("3", "6"), ("", "1")]


def test_only_the_chosen_metrics_are_open_and_they_reflow(report):
    records = [record for record in samplers() if record["profile"].startswith("top_p")]
    with opened(report(records, "--x", "mean_logprob", "--y", "words", "--sort", "length"), viewport=WINDOW) as page:
        assert "top_p" in page.locator(".chart").first.locator("svg:visible").text_content()
        panels = page.locator(".chart").last.locator(".panels svg:visible")
        titles = [panel.locator("text").last.text_content() for panel in panels.all()]
        assert titles == ["mean logprob", "words", "tokens"]
        assert page.locator(".panels svg:visible").count() == 4
        assert len({panel.bounding_box()["y"] for panel in panels.all()}) == 1
        page.set_viewport_size(PHONE)
        assert len({panel.bounding_box()["x"] for panel in panels.all()}) == 1
        page.get_by_text("other metric").click()
        assert panels.count() > 3
        ids = page.locator("[id]").evaluate_all("all => all.map(one => one.id)")
        assert len(ids) == len(set(ids))
        check_fits(page)


def test_a_sweeps_page_has_the_figure(model, write):
    command = "sweep", "--prompts", write("p.txt", "w4\nw5\n"), "-m", model, "-p", "top_p", "--grid", "top_p=0.5,0.9"
    flags = "--max-new-tokens", 4, "--seed", 0, "--x", "length", "--y", "mean_logprob", "-o", "page.html"
    assert decode(*command, *flags).status == 0
    with opened(Path("page.html")) as page:
        assert page.locator("h2").first.text_content() == "mean logprob against tokens"
        check_fits(page)
        check_links_land_below_the_header(page, page.locator('a[*|href="#profile-1"] use:visible').first, "#profile-1")
