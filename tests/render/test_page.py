"""`--format html`, in a browser."""

import json
from pathlib import Path

from tests.support import tiny
from tests.support.browser import opened
from tests.support.command import decode

MARKUP = "</script><img/src=x/onerror=alert(1)>'\"<b>&amp;{{7*7}}"


def test_the_page_shows_alternatives_and_keeps_markup_as_text(write, tmp_path):
    folder = tiny.copy_of("gpt2", tmp_path)
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"w9"', json.dumps(MARKUP)))
    write("p.yaml", f"strategy: greedy\nname: {json.dumps(MARKUP)}\nprefix: {json.dumps(MARKUP)}")
    command = "compare", MARKUP, "-m", folder, "-p", "p.yaml", "-p", "beam"
    record = decode(*command, "--format", "jsonl").records[0]
    assert decode(*command, "-o", "page.html") == (0, "", "")

    with opened(Path("page.html")) as page:
        assert page.locator("img, main b:not(.bars, .line)").count() == 0
        assert page.locator(".prompt").text_content() == page.locator("h3").first.text_content() == MARKUP
        assert page.locator(".output").first.text_content() == record["text"]
        left, right = (card.bounding_box() for card in page.locator("article").all())
        assert (left["y"], left["x"] < right["x"]) == (right["y"], True)

        tokens, tip = page.locator(".token"), page.locator("#tip")
        assert not tip.is_visible()
        tokens.first.hover()
        labels = [label.strip("·") for label in tip.locator("code").all_text_contents()]
        assert labels[:3] == [other["text"].strip() for other in record["tokens"][0]["alternatives"]]
        assert MARKUP in labels
        tokens.nth(1).focus()
        page.keyboard.press("ArrowRight")
        assert tip.inner_text().startswith("step 3 ")
        assert page.locator("svg").first.locator("rect").count() == len(record["tokens"])

        def colours():
            return tokens.evaluate_all("all => all.map(token => getComputedStyle(token).backgroundColor)")

        by_probability = colours()
        page.get_by_label("rank", exact=True).check()
        by_rank = colours()
        page.emulate_media(color_scheme="dark")
        assert by_probability != by_rank != colours()


def test_run_and_score_write_pages_too(model):
    assert decode("run", "w4", "-m", model, "--format", "html").out.rstrip().endswith("</html>")
    page = decode("score", "w4", "--text", "w5 w6", "-p", "top_k,top_k=1", "-m", model, "--format", "html").out
    assert all(word in page for word in ("perplexity", " removed", "top_k ≥"))
