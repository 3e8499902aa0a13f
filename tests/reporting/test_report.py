import csv
import io
import json
import shutil

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import toolkit
from toolkit.errors import InputError

NAME = "=<img src=x onerror=alert(1)>|$a$ @team"


@pytest.fixture(scope="module")
def saved(cli, colours, tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    shutil.copy(colours.model, model := folder / f"{NAME}.onnx")
    both = "--variant", "float,int8", "--calibration", colours.data, *colours.flags, "--json"
    runs = {
        "bench": ("bench", model, "--batch", "1,4", "--duration", "200ms", "--api-key", "s3cret"),
        "eval": ("eval", model, "--data", colours.data),
    }
    for name, words in runs.items():
        (folder / f"{name}.json").write_text(json.dumps(cli(*words, *both).json))
    return folder / "bench.json", folder / "eval.json"


def test_the_page_stands_alone_in_a_browser(cli, saved, tmp_path):
    assert cli("report", *saved, "--output", tmp_path / "page.html").code == 0
    program = shutil.which("chromium") or pytest.skip("needs chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=program, args=quiet).new_page()
        events = []
        for kind in ("request", "dialog", "console", "pageerror"):
            page.on(kind, lambda event: events.append(event))
        page.goto((tmp_path / "page.html").as_uri())
        assert len(events) == 1
        assert page.inner_text("h1") == NAME
        assert page.inner_text("#recommendation").startswith(f"For {NAME} at batch 1, use ")
        titles = [own.partition(":")[0] for own in page.locator("h2").all_inner_texts()]
        charts = ["Speed against accuracy", "Speed-up by batch size", "Latency"]
        assert titles == [*charts, "Speed", "Accuracy", "Machine", "To reproduce"]
        assert all(own.bounding_box()["height"] > 100 for own in page.locator("svg").all())
        assert "(frontier)" in page.locator("svg").first.text_content()
        assert "--batch 1,4" in page.inner_text("pre")
        assert "s3cret" not in page.content()
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_other_forms(saved, tmp_path):
    summary = toolkit.write_report(saved, tmp_path / "rows.csv")
    prose = [line for line in summary.splitlines() if not line.startswith("    ")]
    assert not any("<img" in line or "@team" in line for line in prose)
    table = [line for line in summary.split("### ")[1].splitlines() if "|" in line]
    assert len({line.count(" | ") for line in table}) == 1
    rows = list(csv.DictReader(io.StringIO((tmp_path / "rows.csv").read_text())))
    timed = json.loads(saved[0].read_text())["rows"]
    assert [float(row["throughput"]) for row in rows[:4]] == pytest.approx(
        [r["throughput"] for r in timed], 1e-5
    )
    assert {row["model"] for row in rows} == {f"'{NAME}"}
    toolkit.write_report(saved, tmp_path / "picture.png")
    with Image.open(tmp_path / "picture.png") as picture:
        assert picture.width > picture.height > 600


@pytest.mark.parametrize(
    ("drop", "phrases"),
    [
        (0.4, ["use int8", "3.00x float", "loses 0.4 points"]),
        (2.5, ["use float", "but loses 2.5 points"]),
        (None, ["use float", "but its accuracy was not measured"]),
    ],
)
def test_speed_is_recommended_only_with_its_accuracy(saved, tmp_path, drop, phrases):
    bench, scores = (json.loads(path.read_text()) for path in saved)
    for row in bench["rows"]:
        rate = 300 if row["variant"] == "int8" else 100
        row |= {"throughput": rate, "round_throughputs": [rate] * 8, "accuracy": None}
    scores["rows"][1]["drop"] = drop and {"value": drop, "low": drop - 1, "high": drop + 1}
    for name, document in (("a.json", bench), ("b.json", scores)):
        (tmp_path / name).write_text(json.dumps(document))
    summary = toolkit.write_report([tmp_path / "a.json", tmp_path / "b.json"])
    assert all(phrase in summary.splitlines()[2] for phrase in phrases), summary


@pytest.mark.parametrize("budget", [25, 0.01])
@pytest.mark.slow
def test_tunes_choice_is_the_recommendation(colours, tmp_path, budget):
    result = toolkit.tune(
        colours.model, colours.data, budget=budget, backend="onnxruntime", **colours.description
    )
    assert f"use {result.chosen.name}" in toolkit.write_report(result, tmp_path / "page.html")


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("{", "not valid JSON"),
        ("[]", "no schema"),
        ('{"schema": 2}', "Upgrade"),
        ('{"schema": 1, "arch": "x86_64"}', "machine"),
    ],
)
def test_what_is_no_result_is_refused(tmp_path, text, phrase):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=phrase):
        toolkit.write_report(tmp_path / "a.json")
