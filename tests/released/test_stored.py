"""What a release stored still opens whole, and gives the answers that it gave then."""

import json
import shutil

import pytest

import toolkit
from tests.serving.servers import NO_PORTS

BUNDLES = ["text-float", "text-int8", "text-tuned", "image-int8", "image-pruned-int8.zip", "table"]


@pytest.fixture(scope="module", params=["a46c848"])
def stored(request, shared):
    return shared / "released" / request.param


def assert_answers(cli, stored, model, name, **options):
    entry = json.loads((stored / "answers.json").read_text())[f"bundles/{name}"]
    got = cli("run", model, stored / entry["input"], "--json", **options).json["predictions"]
    labels, scores = zip(*entry["answers"], strict=True)
    assert [row["label"] for row in got] == list(labels)
    assert [row["score"] for row in got] == pytest.approx(scores, abs=0.03)


def assert_holds(new, old, place=""):
    """`new` has every value of `old`, and may have more keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{place}.{key}"
            assert_holds(new[key], value, f"{place}.{key}")
    elif isinstance(old, list):
        for own, other in zip(new, old, strict=True):
            assert_holds(own, other, f"{place}[]")
    else:
        assert new == old, place


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_gives_its_answers(cli, stored, name):
    assert_answers(cli, stored, stored / "bundles" / name, name)


@pytest.mark.parametrize("name", [name for name in BUNDLES if not name.endswith(".zip")])
def test_a_bundle_opens_whole_and_is_left_unchanged(stored, name, tmp_path):
    folder = shutil.copytree(stored / "bundles" / name, tmp_path / name)
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    saved = json.loads(before["bundle.json"])
    got = toolkit.get(folder, variant=saved["variant"])
    assert_holds(got.bundle.info.model_dump(mode="json"), saved)
    assert got.model_file == folder / "model.onnx"
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


def test_a_tuned_bundle_keeps_the_checksum_that_its_result_names(stored):
    chosen = json.loads((stored / "results/tune.json").read_text())["chosen"]
    assert toolkit.get(stored / "bundles/text-tuned").bundle.checksum == chosen["bundle_checksum"]


def test_a_float_bundle_can_be_quantized_and_served(stored):
    entry = json.loads((stored / "answers.json").read_text())["bundles/text-float"]
    text = (stored / entry["input"]).read_text().splitlines()[0]
    model = stored / "bundles/text-float"
    with toolkit.Server([model], name="notes", variant="int8", **NO_PORTS) as server:
        (answer,) = server.predict("notes", [text]).result()
    assert answer["label"] == entry["answers"][0][0]


def test_a_manifest_names_its_model(cli, stored):
    assert_answers(cli, stored, "notes", "text-float", env={"TOOLKIT_ZOO": str(stored / "zoo")})


def test_a_capture_opens_whole(stored):
    saved = json.loads((stored / "capture.json").read_text())
    assert saved.pop("format_version") == 1
    assert_holds(json.loads(json.dumps(toolkit.detect(stored / "capture.json").to_json())), saved)


@pytest.mark.parametrize("name", ["bench", "eval", "tune"])
def test_a_result_is_reported(stored, name, tmp_path):
    file = stored / "results" / f"{name}.json"
    saved = json.loads(file.read_text())
    summary = toolkit.write_report([file], tmp_path / "report.html")
    for row in saved.get("rows") or [saved["chosen"]]:
        assert row["variant"] in summary
    assert saved["machine"]["model_name"] in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", ["bench", "eval"])
def test_a_result_is_no_worse_than_itself(stored, name):
    file = stored / "results" / f"{name}.json"
    compared = toolkit.compare(file, file)
    assert compared.rows
    assert not compared.regressed
