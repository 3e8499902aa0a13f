"""Telling which boosting library a file needs, without any of them installed."""

import joblib
import pytest

from toolkit.errors import InputError
from toolkit.models.sources.model_files import models_at

XGBOOST, LIGHTGBM = '{"learner":{"attributes":{}}}', "tree\nversion=v4\nnum_class=1\n"


@pytest.mark.parametrize(
    ("name", "content", "library"),
    [
        ("a.json", XGBOOST.encode(), "xgboost"),
        ("a.JSON", b'\xef\xbb\xbf{\r\n  "learner": {\r\n    "attributes": {}', "xgboost"),
        ("a.model", b"{L\0\0\0\0\0\0\0\x07learner{", "xgboost"),
        ("a.txt", LIGHTGBM.replace("\n", "\r\n").encode("utf-16"), "lightgbm"),
        ("a.bin", b"CBM1....", "catboost"),
    ],
)
def test_a_model_file_is_known_by_its_content(tmp_path, name, content, library):
    (path := tmp_path / name).write_bytes(content)
    (file,) = models_at(path, path)
    assert (file.format, file.variant, file.is_pickled) == (library, "float", False)


@pytest.mark.parametrize("content", ["", "tree\nbush\n", '[{"nodeid": 0}]', '{"learner": "me"}'])
@pytest.mark.parametrize("name", ["a.json", "a.txt"])
def test_other_files_with_these_suffixes_are_refused(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(InputError, match="is not a model") as caught:
        models_at(path, path)
    assert "save_model" in caught.value.hint


def test_a_folder_may_hold_labels_and_settings_beside_the_model(tmp_path):
    for name, text in {"model.txt": LIGHTGBM, "labels.txt": "tree\n", "a.json": "{}"}.items():
        (tmp_path / name).write_text(text)
    assert [file.path.name for file in models_at(tmp_path, tmp_path)] == ["model.txt"]


@pytest.mark.parametrize("compress", [0, "zlib", "gzip", "bz2", "xz", "lzma"])
@pytest.mark.parametrize(
    ("modules", "model_format"),
    [
        (["sklearn.pipeline", "xgboost"], "sklearn"),
        (["sklearn.pipeline", "lightgbm.basic"], "lightgbm"),
        (["catboost.core", "xgboost.sklearn"], "boosters"),
    ],
)
def test_a_pickle_gets_the_build_of_the_libraries_in_it(tmp_path, compress, modules, model_format):
    joblib.dump([bytes(1_100_000), *modules], path := tmp_path / "a.joblib", compress=compress)
    (file,) = models_at(path, path)
    assert (file.format, file.is_pickled) == (model_format, True)
