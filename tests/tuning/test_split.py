import shutil
from pathlib import Path

import pytest

from tests import redundant
from toolkit.data import DatasetSpec, Examples, read_images
from toolkit.errors import InputError
from toolkit.tuning.split import split

TEXTS = redundant.sentences(90, 0)


def parts_of(bundle, texts, calibration=None, seed=0):
    given = calibration and DatasetSpec.of(calibration)
    return split(bundle, Examples(Path("data.txt"), tuple(texts)), given, seed)


def test_three_parts_cover_the_data_once_and_follow_the_seed(text_bundle):
    parts = parts_of(text_bundle, TEXTS)
    rows = parts.search.rows, parts.confirm.rows, parts.calibration_rows
    assert [len(own) for own in rows] == [30] * 3
    assert sorted(sum(rows, ())) == list(range(90))
    assert set(parts.calibration.examples.inputs) == {TEXTS[row] for row in rows[2]}
    assert parts_of(text_bundle, TEXTS) == parts
    assert parts_of(text_bundle, TEXTS, seed=1).confirm.rows != parts.confirm.rows


def test_copies_of_a_text_stay_on_one_side(text_bundle):
    parts = parts_of(text_bundle, [*TEXTS, *(f" {text.upper()}" for text in TEXTS)])
    assert not {row % 90 for row in parts.search.rows} & {row % 90 for row in parts.confirm.rows}


def test_overlap_is_reported_and_does_not_calibrate(text_bundle, tmp_path, caplog):
    others = redundant.sentences(50, 1)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS[:7] + others))
    parts = parts_of(text_bundle, TEXTS, tmp_path / "texts.txt")
    assert (parts.overlap, len(parts.search), len(parts.confirm)) == (7, 45, 45)
    assert list(parts.calibration.examples.inputs) == others
    assert "7 of 57" in caplog.text


def test_renamed_images_are_still_overlap(colours, colour_bundle, tmp_path, caplog):
    data = read_images(colours.data)
    for index, image in enumerate(data.inputs):
        shutil.copy(image, tmp_path / f"copy-{index}.png")
    parts = split(colour_bundle, data, DatasetSpec.of(tmp_path), 0)
    assert parts.overlap == 20
    assert "A third of --data" in caplog.text
    assert len(parts.calibration_rows) == 6


def test_too_few_samples(text_bundle):
    with pytest.raises(InputError, match="at least 6 different samples"):
        parts_of(text_bundle, ["good", "bad"] * 50)
