import pytest

from toolkit import files
from toolkit.errors import SystemFault


@pytest.mark.parametrize("old_is_folder", [True, False])
def test_an_interrupted_write_leaves_what_was_there(tmp_path, old_is_folder):
    old = tmp_path / "out" / "a" if old_is_folder else tmp_path / "out"
    files.write_atomically(old, "old")
    with pytest.raises(KeyboardInterrupt), files.staged(tmp_path / "out") as spare:
        spare.write_text("half")
        raise KeyboardInterrupt
    assert old.read_text() == "old"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_folder_is_replaced_whole(tmp_path):
    files.write_atomically(tmp_path / "out" / "a", "old")
    with files.staged(tmp_path / "out") as spare:
        files.write_atomically(spare / "b", "new")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["b", "out"]


def test_a_home_in_use_cannot_be_owned(home):
    refusal = pytest.raises(SystemFault, match="Another toolkit process")
    with files.using_home(), files.using_home(), refusal, files.owning_home():
        pass
    with files.owning_home():
        assert home.is_dir()
