"""`report --x --y`: a curve for each method, on any two metrics."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

import decodecli
from decodecli.render import canvas, plots
from decodecli.render.series import Methods
from tests.render.reports import cell, lines, samplers
from tests.support.command import decode, process

AXES = "--x", "mean_logprob", "--y", "words"


def methods(records, **options):
    return {one.label: list(one.values) for one in Methods(decodecli.report(records, **options)).series}


def cells(*names, **more):
    return [record for name in names for record in cell(name, **more)]


def drawn(records, x="mean_logprob", y="words"):
    with canvas.styled():
        return next(plots._figures(decodecli.report(records, x=x, y=y), linked=False))[1]


def legend(figure):
    [box] = figure.legends
    return {text.get_text(): handle for text, handle in zip(box.get_texts(), box.legend_handles, strict=True)}


def test_each_profile_follows_its_own_key_and_no_limit_comes_last():
    assert methods(samplers()) == {"top_p": [0.5, 0.9, 0.95], "top_k": [5, 20, 0], "min_p": [0.02, 0.1], "greedy": []}


def test_with_two_swept_keys_the_one_with_more_values_runs_along_the_curve():
    def grid(temperatures):
        return methods(cells(*(f"top_p,temperature={t},top_p={p}" for t in temperatures for p in (0.5, 0.9))))

    assert grid([1, 2]) == {"top_p,temperature=1": [0.5, 0.9], "top_p,temperature=2": [0.5, 0.9]}
    assert grid([1, 2, 3]) == {f"top_p,top_p={p} (by temperature)": [1, 2, 3] for p in (0.5, 0.9)}


def test_one_profile_can_have_a_curve_for_each_of_two_keys():
    found = methods(cells("sample,top_p=0.5", "sample,top_p=0.9", "sample,top_k=5", "sample,top_k=9"))
    assert found == {"sample (by top_p)": [0.5, 0.9], "sample (by top_k)": [5, 9]}


def test_models_templates_and_hidden_settings_are_never_joined():
    names = "top_p,top_p=0.5", "top_p,top_p=0.9"
    by_model = cells(*names, model="lab/ferry-1B") + cells(*names, model="lab/ferry-7B")
    assert methods(by_model) == {"top_p,model=1B": [0.5, 0.9], "top_p,model=7B": [0.5, 0.9]}
    for other in ({"template": "Q: {prompt}"}, {"settings": {"strategy": "top_p", "top_p": 0.9, "temperature": 2}}):
        assert methods(cell(names[0]) + cell(names[1], **other)) == {name: [] for name in names}


def test_templates_go_by_their_labels_and_the_caption_spells_them_out(write):
    records = [
        {"profile": f"top_p,template={json.dumps(text)},top_p={p}", "template": text, "settings": {"top_p": p}}
        for text in ("Q: {prompt}", "Say {prompt}")
        for p in (0.5, 0.9)
    ]
    records = [record | {"text": "a b", "token_ids": [1], "logprob": -1} for record in records]
    assert methods(records) == {"top_p,template=T1": [0.5, 0.9], "top_p,template=T2": [0.5, 0.9]}
    assert "T2: Say {prompt}" in decode("report", write("r.jsonl", lines(records)), *AXES, "--format", "svg").out


@pytest.mark.parametrize("names", [["a,seed=1", "a,seed=2"], ["a,chat=true", "a,chat=false"], ['a,k="1"', 'a,k="2"']])
def test_seeds_switches_and_texts_make_no_curve(names):
    assert methods(cells(*names)) == {name: [] for name in names}


def test_another_tools_records_get_their_curves_from_their_names():
    records = [{"profile": f"{name},top-p={p}", "text": "a"} for name in "ab" for p in (0.9, 0.15)]
    assert methods(records) == {"a (by top-p)": [0.15, 0.9], "b (by top-p)": [0.15, 0.9]}


def test_profiles_that_differ_in_one_key_are_plotted_against_it():
    records = cell("hot", settings={"temperature": 2}) + cell("cold", settings={"temperature": 0.5})
    [(key, [curve])] = Methods(decodecli.report(records)).by_key()
    assert (key, curve.name, curve.values) == ("temperature", "cold / hot", [0.5, 2])


def test_the_figure_has_the_reports_values_intervals_and_labels():
    figure = drawn(samplers())
    [axes], handles = figure.axes, legend(figure)
    assert list(handles) == ["top_p", "top_k", "min_p", "greedy"]
    own = [line for line in axes.lines if line.get_color() == handles["top_k"].get_color()]
    bars, curve = (line.get_xydata().tolist() for line in own if len(line.get_xdata()) > 1)
    assert curve == [pytest.approx([-words / 3, words]) for words in (4, 8, 12)]
    metrics = next(row for row in decodecli.report(samplers()).profiles if row.name == "top_k,top_k=5").metrics
    x, y = metrics["mean_logprob"], metrics["words"]
    assert all(end in bars for end in ([x.low, y.value], [x.high, y.value], [x.value, y.low], [x.value, y.high]))
    labels = {text.get_text(): text.xy[1] for text in axes.texts if text.get_text()}
    assert labels == {"0.5": 5, "0.9": 9, "0.95": 11, "5": 4, "20": 8, "0": 12, "0.1": 6, "0.02": 10, "greedy": 2}


def test_the_references_are_a_line_or_a_mark():
    records = samplers(reference="one two three")

    def in_ink(figure):
        assert "references" in legend(figure)
        return [line.get_xydata().tolist() for line in figure.axes[0].lines if line.get_color() == canvas.INK]

    assert in_ink(drawn(records)) == [[[0, 3], [1, 3]]]
    assert in_ink(drawn(records, "words", "mean_logprob")) == [[[3, 0], [3, 1]]]
    assert [[3, 100]] in in_ink(drawn(records, "words", "diversity"))
    assert "references" not in legend(drawn(records, "length", "mean_logprob"))


def test_a_cell_keeps_its_methods_colour_in_every_figure_however_the_report_is_sorted():
    colours = set()
    for sort in (None, "words:min"):
        for chart in plots.charts(decodecli.report(samplers(), x="length", y="words", sort=sort, metrics="diversity")):
            svg = "".join([*chart.shown, *chart.folded])
            colours |= set(re.findall(r"<title>(\w+)[^<]*</title>.*?<use [^>]*fill: (#\w+)", svg, re.DOTALL))
    assert len(colours) == len(dict(colours)) == len(set(dict(colours).values())) == 4


def test_more_methods_than_colours_differ_even_in_grey_and_fit_the_figure():
    figure = drawn(cells(*(f"_sampler_number_{n},k={k}" for n in range(30) for k in (1, 2))))
    looks = {(one.get_marker(), one._unscaled_dash_pattern[1].__repr__()) for one in legend(figure).values()}
    box = figure.legends[0].get_window_extent()
    assert (len(looks), box.x0 >= 0, box.x1 <= figure.bbox.x1) == (30, True, True)
    assert box.y1 <= figure.axes[0].get_tightbbox().y0


def test_a_cell_that_cannot_be_drawn_is_named(write):
    write("r.jsonl", lines([*samplers(), {"profile": "server", "text": "a b"}]))
    for output_format in ("svg", "html"):
        assert "finite mean logprob: server" in decode("report", "r.jsonl", *AXES, "--format", output_format).out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--x", "words"], ["two axes", "--y"]),
        (["--x", "words", "--y", "diversty"], ["--y", "did you mean diversity"]),
        (["--x", "words", "--y", "accuracy"], ["--grade"]),
        (["--x", "coherence", "--y", "words"], ["no value", "coherence"]),
        (["--x", "mean_logprob", "--y", "finish_eos"], ["no cell has finite values of both"]),
    ],
)
def test_axes_that_cannot_be_drawn_are_refused(write, flags, words):
    write("r.jsonl", lines([*samplers(), {"profile": "server", "text": "a b", "finish_reason": "eos"}]))
    decode("report", "r.jsonl", *flags, "-o", "f.svg").refused(*words)
    assert not Path("f.svg").exists()


def test_an_svg_is_small_repeatable_and_keeps_names_as_they_are(write):
    name = '<g id="x"> 0.123456 $\\bad{$ & 中文'
    write("r.jsonl", lines(samplers() + cell(name, settings={})))
    result = process("report", "r.jsonl", *AXES, "--format", "svg")
    assert result == (0, decode("report", "r.jsonl", *AXES, "--format", "svg").out, "")
    assert len(result.out) < 16_000
    assert name in ElementTree.fromstring(result.out).itertext()


def test_a_png_says_if_its_font_lacks_a_character(write):
    for name, is_noted in (("é", False), ("中", True)):
        result = decode("report", write("r.jsonl", lines(cell(name))), *AXES, "-o", f"{is_noted}.png")
        assert (result.status, "drawn as boxes" in result.err) == (0, is_noted)
