import numpy as np
import pytest

from toolkit.data import arrays, count_arrays, read_arrays
from toolkit.errors import InputError


def test_a_folder_yields_its_samples_in_order(tmp_path):
    ids = np.arange(6).reshape(3, 2)
    np.savez(tmp_path / "b.npz", ids=ids[2:], scale=np.float32([3]))
    np.savez_compressed(tmp_path / "a.npz", ids=ids[:2], scale=np.array([1, 2], ">f4"))
    (tmp_path / "._a.npz").write_text("litter")
    samples = list(read_arrays(tmp_path))
    assert (count_arrays(tmp_path), count_arrays(tmp_path / "a.npz")) == (3, 2)
    assert [sample["ids"].tolist() for sample in samples] == [[[0, 1]], [[2, 3]], [[4, 5]]]
    assert [sample["scale"].tolist() for sample in samples] == [[1], [2], [3]]
    assert samples[0]["scale"].dtype == np.float32


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": np.zeros(2), "b": np.zeros(3)}, "a has 2, b has 3"),
        ({"a": np.array([{}])}, "not numbers"),
        ({"a": np.array([b"bytes"])}, "not numbers"),
        ({"a": np.float32(1)}, "no axis"),
        ({"a": np.zeros((0, 3))}, "no samples"),
        ({}, "no samples"),
    ],
)
def test_unusable_arrays_are_reported_before_the_first_sample(tmp_path, content, message):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(InputError, match=message):
        read_arrays(tmp_path / "a.npz")


def test_unusable_files(tmp_path, monkeypatch):
    first, second = tmp_path / "a.npz", tmp_path / "b.npz"
    with pytest.raises(InputError, match=r"no \.npz files"):
        count_arrays(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        count_arrays(first)
    np.savez(first, x=np.zeros(100))
    np.savez(second, y=np.zeros(100))
    with pytest.raises(InputError, match="same arrays"):
        count_arrays(tmp_path)
    second.write_bytes(first.read_bytes()[:300])
    with pytest.raises(InputError, match=r"b\.npz is damaged"):
        count_arrays(tmp_path)
    monkeypatch.setattr(arrays, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(InputError, match="more than the limit"):
        count_arrays(first)
