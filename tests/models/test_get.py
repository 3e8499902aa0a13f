import json
import resource
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import toolkit
from tests import tiny
from tests.waiting import wait_until
from toolkit.errors import InputError
from toolkit.models.sources import zips
from toolkit.models.sources.manifests import entries


def test_the_store_is_keyed_by_content_not_by_name(tmp_path):
    first, second, third = (
        toolkit.get(tiny.save(tiny.dense(np.eye(16) * factor), tmp_path / "same.onnx")).path
        for factor in (1, 2, 1)
    )
    assert first == third != second


def test_other_calibration_data_gives_another_bundle(colour_bundle, tmp_path):
    def quantized(colour):
        tiny.write_photo(tmp_path / "same.png", colour)
        return toolkit.get(colour_bundle.path, variant="int8", calibration=tmp_path).model_file

    assert quantized("red").read_bytes() != quantized("blue").read_bytes()


def test_a_damaged_entry_is_made_again(words, home, caplog):
    path = toolkit.get(words.model, variant="int8").model_file
    sound = path.read_bytes()
    path.write_bytes(sound[:-1])
    assert toolkit.get(words.model, variant="int8").model_file.read_bytes() == sound
    assert "damaged" in caplog.text


def start_get(model):
    command = [sys.executable, "-m", "toolkit", "get", model, "--variant", "int8", "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_two_runs_at_once_do_the_work_once(words, home):
    runs = [start_get(words.model) for _ in range(2)]
    (first, first_log), (second, second_log) = (run.communicate() for run in runs)
    assert json.loads(first) == json.loads(second)
    assert (first_log + second_log).count("Quantizing words for") == 1


@pytest.mark.parametrize(("sent", "code"), [(2, 130), (15, 143), (9, -9)])
def test_the_run_after_an_interruption_succeeds(words, home, sent, code):
    with start_get(words.model) as run:
        wait_until(lambda: any(home.glob("store/.*int8*")))
        run.send_signal(sent)
        assert "Traceback" not in run.communicate()[1]
    assert run.returncode == code
    assert any(home.glob("store/.*")) == (sent == 9)
    assert toolkit.get(words.model, variant="int8").variant == "int8"
    assert not any(home.glob("store/.*"))


def test_a_write_that_runs_out_of_room(cli, words, home):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    cli("get", words.model, preexec_fn=limit).refused(3, "disk is full", "toolkit clean")
    assert not list(home.glob("store/*"))
    assert cli("get", words.model).code == 0


@pytest.mark.parametrize(
    ("target", "variant", "reason"),
    [("zen3", "int8", "AVX2"), ("zen4", "int8", "VNNI"), ("sandybridge", "float", "no fast int8")],
)
def test_with_no_variant_it_chooses_for_the_cpu(words, target, variant, reason):
    got = toolkit.get(words.model, target=target)
    assert got.variant == variant
    assert reason in got.reason


def test_with_no_variant_and_no_data_a_convolutional_model_stays_float(colours):
    got = toolkit.get(colours.model, target="zen3")
    assert got.variant == "float"
    assert "--calibration" in got.reason


@pytest.mark.parametrize("name", ["a folder", "packed.zip", "bare.onnx"])
def test_output_forms_load_with_an_empty_store(text_bundle, tmp_path, name, home):
    got = toolkit.get(text_bundle.path, variant="int8", output=tmp_path / name)
    inputs = tiny.tokens([2, 9, 3])
    want = tiny.bare_run(got.bundle.model_path, inputs)
    shutil.rmtree(home)
    model = toolkit.load(tmp_path / name)
    assert (got.path, model.variant) == (tmp_path / name, "int8")
    np.testing.assert_array_equal(model.infer(inputs)["logits"], want)


def test_an_output_is_replaced_only_with_force_and_never_over_the_model(words, tmp_path):
    (tmp_path / "mine.txt").write_text("keep")
    with pytest.raises(InputError, match="--force"):
        toolkit.get(words.model, output=tmp_path)
    with pytest.raises(InputError, match="would delete"):
        toolkit.get(shutil.copy(words.model, tmp_path), output=tmp_path, force=True)
    with pytest.raises(InputError, match="would delete"):
        toolkit.get(words.model, calibration=tmp_path / "mine.txt", output=tmp_path, force=True)
    assert (tmp_path / "mine.txt").exists()
    assert toolkit.get(words.model, output=tmp_path, force=True).model_file.exists()
    assert not (tmp_path / "mine.txt").exists()


def test_a_zip_stays_in_its_folder_and_within_its_size(text_bundle, tmp_path, home, monkeypatch):
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        for path in text_bundle.path.iterdir():
            archive.write(path, f"inner/{path.name}")
        archive.writestr("inner/../../escaped", "x")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="over the limit"):
        patch.setattr(zips, "MAX_ZIP_BYTES", 1000)
        toolkit.load(tmp_path / "b.zip")
    assert toolkit.load(tmp_path / "b.zip").bundle.checksum == text_bundle.checksum
    assert not list(tmp_path.rglob("escaped"))
    (tmp_path / "b.zip").write_bytes(b"PK")
    with pytest.raises(InputError, match="damaged"):
        toolkit.load(tmp_path / "b.zip")


def test_a_zoo_name_comes_first_and_a_dot_forces_the_path(text_bundle, tmp_path, monkeypatch):
    from toolkit.models.resolve import resolve
    from toolkit.models.spec import ModelSpec

    monkeypatch.chdir(tmp_path)
    shutil.copytree(text_bundle.path, "resnet50")
    names = ["resnet50", "./resnet50", "microsoft/resnet-50"]
    assert [resolve(ModelSpec(model=n)).name for n in names] == ["resnet50", "words", "resnet50"]


def test_zoo_entries_are_pinned_and_their_ranges_are_for_that_revision():
    assert entries()["resnet50"].read_ranges()
    for entry in (own for own in entries().values() if own.source and (own.verified or own.files)):
        assert entry.files
        assert len(entry.revision) == 40
        assert entry.ranges is None or entry.read_ranges().revision == entry.revision
