"""`apply` does only what changed and says why, and `--locked` accepts no change."""

import json
import os
import shutil
import signal
import sys
import time
from unittest.mock import patch

import jsonschema
import pytest

import toolkit
from tests import tiny
from tests.fork_server import run_process
from tests.inline_jobs import inline_jobs  # noqa: F401
from tests.projects.folders import (
    actions,
    edit,
    files_of,
    fresh_machine,
    lock_of,
    remade,
    table,
    write_project,
)
from toolkit.errors import GateError, InputError
from toolkit.projects import checksums, making
from toolkit.projects.schemas import FOLDER


@pytest.fixture(scope="module")
def applied(tmp_path_factory, twins, colours):
    folder = tmp_path_factory.mktemp("project")
    write_project(
        folder,
        table(folder, "text", twins, data=twins.data, variant="int8", max_drop=5),
        table(folder, "photos", colours),
    )
    return folder, toolkit.apply(folder)


@pytest.fixture
def folder(applied, tmp_path):
    """A copy of a project that is up to date."""
    return shutil.copytree(applied[0], tmp_path / "project")


def test_the_first_run_gates_and_locks_and_the_second_does_nothing(applied, folder, twins, cli):
    text, photos = (model.bundles[0] for model in applied[1].models)
    assert (text.variant, text.gate, photos.variant, photos.gate) == (
        *("int8", "passed"),
        *("float", "unchanged"),
    )
    (row,) = toolkit.evaluate(twins.model, twins.data, variant="int8", **twins.description).rows
    assert (text.accuracy.value, text.accuracy.drop) == (row.value, row.drop.value)
    lock = lock_of(folder)
    jsonschema.validate(lock, json.loads((FOLDER / "lock.schema.json").read_text()))
    digest = run_process(["sha256sum", twins.data]).stdout.split()[0]
    assert lock["models"]["text"]["checksums"]["data"] == digest
    assert str(applied[0]) not in json.dumps(lock)

    before = (folder / "toolkit.lock").stat()
    edit(folder / "toolkit.toml", "max_drop = 5", "max_drop = 5.0  # the same\nstrict = false")
    (folder / "text/data.tsv").touch()
    again = cli("apply", "--json", cwd=folder).json
    assert not again["changed"]
    assert [model["bundles"][0]["path"] for model in again["models"]] == [
        str(own.path) for own in (text, photos)
    ]
    assert (folder / "toolkit.lock").stat().st_ino == before.st_ino


@pytest.mark.parametrize(
    ("file", "old", "new", "name", "reason"),
    [
        (
            "toolkit.toml",
            "max_drop = 5",
            "max_drop = 4",
            "text",
            "max_drop changed from 5.0 to 4.0",
        ),
        ("text/data.tsv", "\t0\n", "\t1\n", "text", "the data text/data.tsv changed"),
        ("photos/labels.txt", "red", "tan", "photos", "the labels photos/labels.txt changed"),
    ],
)
def test_only_the_model_that_changed_is_made(folder, file, old, new, name, reason):
    edit(folder / file, old, new)
    before, expected = lock_of(folder), {"text": "none", "photos": "none", name: "get"}
    plan = toolkit.apply(folder, dry_run=True)
    with pytest.raises(InputError, match=f"out of date.\n  {name}: {reason}"):
        toolkit.apply(folder, locked=True)
    assert lock_of(folder) == before
    for result in (plan, toolkit.apply(folder)):
        assert actions(result) == expected
        assert [own.reasons for own in result.models if own.reasons] == [(reason,)]
    after = lock_of(folder)["models"]
    assert [key for key in after if after[key] != before["models"][key]] == [name]


def test_locked_fails_without_a_lock_and_on_a_removed_model(folder, cli):
    project = folder / "toolkit.toml"
    project.write_text(project.read_text().partition("[models.photos]")[0])
    cli("apply", "--locked", folder).refused(2, "photos: it is no longer in the project")
    assert actions(toolkit.apply(folder)) == {"text": "none", "photos": "remove"}
    assert list(lock_of(folder)["models"]) == ["text"]
    (folder / "toolkit.lock").unlink()
    cli("apply", "--locked", "--dry-run", project).refused(2, "is not locked")


def test_a_fresh_machine_gets_the_same_files(applied, tmp_path):
    for ours, model in zip(remade(applied[0], tmp_path), applied[1].models, strict=True):
        assert ours.identical and not ours.notes
        assert files_of(ours.path) == files_of(model.bundles[0].path)


def test_a_damaged_bundle_is_made_again(folder, tmp_path):
    with fresh_machine(tmp_path / "home"):
        path = toolkit.apply(folder).models[1].bundles[0].path
        whole = files_of(path)
        (path / "model.onnx").write_bytes(b"")
        result = toolkit.apply(folder, locked=True)
    assert actions(result) == {"text": "none", "photos": "remake"}
    assert files_of(path) == whole


def test_a_bundle_that_differs_is_checked_against_the_evidence_and_says_so(folder, tmp_path):
    lock = lock_of(folder)
    (bundle,) = lock["models"]["text"]["bundles"]
    bundle["model_checksum"], bundle["packages"]["numpy"] = "0" * 64, "1.0"
    (folder / "toolkit.lock").write_text(json.dumps(lock))
    ours = toolkit.apply(folder, locked=True).models[0].bundles[0]
    assert (ours.identical, ours.gate) == (False, "passed")
    assert "not bit-identical" in ours.notes[0] and "for 1.0" in ours.notes[0]

    bundle["accuracy"]["value"] -= 20
    (folder / "toolkit.lock").write_text(json.dumps(lock))
    for _ in range(2):
        with pytest.raises(GateError, match=r"text: .* does not match the locked evidence"):
            toolkit.apply(folder, locked=True)


@pytest.mark.slow
def test_a_failed_gate_changes_no_lock_and_keeps_the_finished_models(folder, twins, cli):
    before = (folder / "toolkit.lock").read_bytes()
    edit(folder / "toolkit.toml", "max_drop = 5", "max_drop = 3")
    few = folder / "few.txt"
    few.write_text("\n".join(twins.data.with_name("unlabelled.txt").read_text().split("\n")[:64]))
    keys = {"data": twins.data, "calibration": few, "variant": "pruned", "prune": 0.8}
    text = (folder / "toolkit.toml").read_text()
    write_project(folder, text, table(folder, "ruined", twins, max_drop=0.1, **keys))
    cli("apply", folder).refused(1, "ruined: pruned misses max_drop = 0.1")
    assert (folder / "toolkit.lock").read_bytes() == before
    write_project(folder, text)
    with patch.object(making, "make_fixed", side_effect=AssertionError):
        assert toolkit.apply(folder).lock_changed


def test_a_model_that_is_not_measured_is_never_passed_in_silence(tmp_path, twins, cli):
    write_project(tmp_path, table(tmp_path, "text", twins, variant="int8"))
    toolkit.apply(tmp_path)
    ran = cli("apply", "--locked", "--json", tmp_path)
    assert ran.json["models"][0]["bundles"][0]["gate"] == "unmeasured"
    assert "was not measured" in ran.err
    cli("apply", "--locked", "--require-gate", tmp_path).refused(2, "was not measured")


def test_targets_share_a_bundle_only_where_it_is_right_and_as_fast(tmp_path, twins):
    model = table(tmp_path, "text", twins, variant="int8")

    def bundles_for(*targets):
        write_project(tmp_path, f"targets = {json.dumps(targets)}", model)
        (found,) = toolkit.apply(tmp_path).models
        infos = ((own, json.loads((own.path / "bundle.json").read_text())) for own in found.bundles)
        return found.action, {own.targets: i["quantization"]["weight_bits"] for own, i in infos}

    assert bundles_for("zen3", "haswell") == ("get", {("haswell", "zen3"): 7})
    both = {("zen3",): 7, ("sapphirerapids", "zen4"): 8}
    assert bundles_for("zen3", "zen4", "sapphirerapids") == ("get", both)
    assert bundles_for("icelake", "zen4") == ("relock", {("icelake", "zen4"): 8})
    with pytest.raises(InputError, match=r"line 1: .*zen4"):
        bundles_for("zen44")


def test_the_images_that_a_list_names_are_locked(tmp_path, colours):
    photos = shutil.copytree(colours.data, tmp_path / "im[g]")
    names = (f"im[g]/{own.parent.name}/{own.name},{own.parent.name}" for own in photos.glob("*/*"))
    (tmp_path / "list.csv").write_text("path,label\n" + "\n".join(names))
    write_project(tmp_path, table(tmp_path, "net", colours, data="list.csv", variant="float"))
    toolkit.apply(tmp_path)
    assert not toolkit.apply(tmp_path, locked=True).changed
    tiny.write_photo(next(photos.glob("red/*")), "green", 99)
    with pytest.raises(InputError, match="the files that it refers to changed"):
        toolkit.apply(tmp_path, locked=True)


def test_a_remembered_checksum_notices_a_change_that_keeps_the_size_and_the_time(tmp_path):
    (file := tmp_path / "a.txt").write_text("one")
    stat = file.stat()
    with patch.object(checksums, "_CLOCK_TICK_NS", -1):
        first = checksums.checksum_of(tmp_path)
        (tmp_path / ".DS_Store").write_text("x")
        with patch.object(checksums, "file_digest", side_effect=AssertionError):
            assert checksums.checksum_of(tmp_path) == first
        while file.stat().st_ctime_ns == stat.st_ctime_ns:
            time.sleep(0.01)
            file.write_text("two")
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        assert checksums.checksum_of(tmp_path) != first


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"drop_low"', '"drop_lwo"', "line {line}: .*Did you mean 'drop_low'"),
        ('"bundles"', '"bundels"', "line {line}: .*Did you mean 'bundles'"),
        ('"format_version": 1', '"format_version": 7', "format version 7"),
        ('"models"', "<<<<<<< HEAD", "not valid JSON.*line {line}.*version control"),
    ],
)
def test_a_fault_in_the_lock_is_named_with_its_line(folder, old, new, words):
    line = (folder / "toolkit.lock").read_text().partition(old)[0].count("\n") + 1
    edit(folder / "toolkit.lock", old, new)
    with pytest.raises(InputError, match=words.format(line=line)):
        toolkit.apply(folder)


# This forks a run for each point, and that run is killed there. The points are all the lines that
# run while any file is written: a Bundle's record, the draft of the lock, and the lock.
KILLED_AT_EACH_POINT = """
import itertools, json, os, pathlib, shutil, signal, sys
import toolkit.commands.apply, toolkit.projects.making, toolkit.models.resolve

folder = pathlib.Path(sys.argv[1])
lock = folder / "toolkit.lock"
old, found = lock.read_text(), []
# Every run is to write the same files, however old the model's are by then.
toolkit.projects.checksums._CLOCK_TICK_NS = 10**18

def run(point):
    count = itertools.count()
    def step(frame, event, argument):
        if event == "line" and next(count) == point:
            os.kill(os.getpid(), signal.SIGKILL)
        return step
    def enter(frame, event, argument):
        name = frame.f_code.co_name
        return step if name in ("write_atomically", "staged", "_write_if_changed") else None
    sys.settrace(enter)
    toolkit.apply(folder)

for point in itertools.count():
    lock.write_text(old)
    shutil.rmtree(pathlib.Path(os.environ["TOOLKIT_HOME"], "projects"))
    pathlib.Path(os.environ["TOOLKIT_HOME"], "projects").mkdir()
    if not (child := os.fork()):
        run(point)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    found.append([code, lock.read_text()])
    if code != -signal.SIGKILL:
        break
print(json.dumps(found))
"""


def test_a_kill_at_any_point_leaves_the_old_lock_or_the_new_one(tmp_path, colours, home):
    first, second = (table(tmp_path, name, colours) for name in ("a", "b"))
    toolkit.apply(write_project(tmp_path, first))
    old = (tmp_path / "toolkit.lock").read_text()
    write_project(tmp_path, first.replace("models.a", "models.c"), second)
    ran = run_process([sys.executable, "-c", KILLED_AT_EACH_POINT, tmp_path])
    assert ran.returncode == 0, ran.stderr
    *killed, (code, new) = json.loads(ran.stdout)
    assert code == 0 and list(json.loads(new)["models"]) == ["c", "b"]
    assert {code for code, _ in killed} == {-signal.SIGKILL}
    assert {text for _, text in killed} == {old, new}
    assert not toolkit.apply(tmp_path, locked=True).changed
