import os
import subprocess
import sys
from contextlib import contextmanager

from toolkit.files import scratch_folder, write_atomically

WRITER = """
import sys
from pathlib import Path
from toolkit.files import scratch_folder, staged

with staged(Path(sys.argv[1])) as temporary, scratch_folder():
    temporary.write_text("whole")
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def writing(path):
    command = [sys.executable, "-c", WRITER, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process


def test_a_killed_writers_files_are_removed_and_a_live_ones_are_not(tmp_path, home):
    folder = tmp_path / "out"
    with writing(folder / "live.csv") as live:
        with writing(folder / "killed.csv") as killed:
            killed.kill()
        assert len(list(folder.glob("*.partial"))) == len(list(home.glob("*.partial"))) == 2
        write_atomically(folder / "next.csv", "")
        with scratch_folder():
            assert len(list(home.glob("*.partial"))) == 2
        assert not list(folder.glob("*killed*"))
    assert live.returncode == 0
    assert (folder / "live.csv").read_text() == "whole"
    assert sorted(path.name for path in folder.iterdir()) == ["live.csv", "next.csv"]
    assert not list(home.glob(".*"))


def test_files_without_a_lock_are_removed_only_if_old_and_ours(tmp_path):
    old, recent, theirs = ".a.csv.0123abcd.partial", ".b.csv.0123abcd.partial", "film.partial"
    for name in (old, recent, theirs):
        (tmp_path / name).touch()
    for name in (old, theirs):
        os.utime(tmp_path / name, (0, 0))
    write_atomically(tmp_path / "next.csv", "")
    assert {path.name for path in tmp_path.glob("*.partial")} == {recent, theirs}


def test_a_folder_that_a_killed_writer_had_moved_aside_is_put_back(tmp_path):
    (tmp_path / ".model.0123abcd.old").mkdir()
    (tmp_path / ".model.0123abcd.partial-lock").write_bytes(b"\0")
    write_atomically(tmp_path / "next.csv", "")
    assert (tmp_path / "model").is_dir()
