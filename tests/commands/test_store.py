"""`list --stored`, and cleaning a part of the store."""

import os
import time
from datetime import datetime
from pathlib import Path

import pytest

import toolkit
from tests.inline_jobs import inline_jobs  # noqa: F401
from toolkit.commands.clean import clean_part
from toolkit.errors import InputError, SystemFault
from toolkit.files import using_home
from toolkit.models.inventory import stored_bundles

DAY = 86_400


@pytest.fixture
def stored(home, colours, twins):
    """The paths of colours in float, and of twins in float and int8."""
    wanted = ((colours, "float"), (twins, "float"), (twins, "int8"))
    return [toolkit.get(own.model, variant=v, **own.description).path for own, v in wanted]


def backdate(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


def test_the_list_has_each_variant_with_its_size_accuracy_and_last_use(stored, twins, home, cli):
    (row,) = toolkit.evaluate(twins.model, twins.data, variant="int8", **twins.description).rows
    backdate(stored[0], 40)
    (home / "store/broken-0123").mkdir()
    found = {Path(own["path"]): own for own in cli("list", "--stored", "--json").json["models"]}
    assert [(found[own]["name"], found[own]["variant"]) for own in stored] == [
        ("colours", "float"),
        ("twins", "float"),
        ("twins", "int8"),
    ]
    assert found[stored[2]]["size_bytes"] == sum(p.stat().st_size for p in stored[2].iterdir())
    assert found[stored[2]]["accuracy"]["value"] == row.value
    used = datetime.fromisoformat(found[stored[0]]["last_used"]).timestamp()
    assert used == pytest.approx(stored[0].stat().st_mtime, abs=1)
    shown = cli("list", "--stored").out
    assert all(words in shown for words in ("40 days ago", f"{row.value:.1f}", "damaged"))


def test_one_model_is_deleted_by_its_name_or_its_file(stored, colours, cli):
    planned = cli("clean", "twins", "--dry-run", "--json").json["removed"]
    assert set(stored[1:]) <= {Path(own["path"]) for own in planned}
    assert all(own.exists() for own in stored)
    cli("clean", "twins", "twnis").refused(2, "nothing of 'twnis'", "Did you mean 'twins'")
    cli("clean", "twins", "--builds").refused(2, "not for builds")
    with using_home(), pytest.raises(SystemFault, match="Another toolkit process"):
        clean_part(["twins"])
    assert cli("clean", "twins", "--json").json["removed"] == planned
    assert [own.path for own in stored_bundles()] == stored[:1]
    clean_part([str(colours.model)])
    assert not stored_bundles()


def test_age_counts_from_the_last_use_and_not_from_the_making(stored, colours, home, cli):
    for path in stored:
        backdate(path, 31)
    toolkit.get(colours.model, variant="float", **colours.description)
    toolkit.load(stored[2]).close()
    assert not cli("clean", "--older-than", "32d", "--json").json["removed"]
    assert not clean_part(["colours"], 30 * DAY)
    assert cli("clean", "--older-than", "30d").code == 0
    assert [own.exists() for own in stored] == [True, False, True]
    assert cli("clean", "--older-than", "30").code == 2


def test_a_download_goes_with_its_model_or_with_age(stored, home):
    zoo, old, new = (
        home / f"downloads/models--{n}" for n in ("microsoft--resnet-50", "a--b", "a--c")
    )
    for folder in (zoo, old, new):
        folder.mkdir(parents=True)
    backdate(old, 31)
    assert [own.path for own in clean_part(["resnet50"])] == [zoo]
    assert [own.path for own in clean_part(older_than=30 * DAY)] == [old]
    assert new.exists()
    with pytest.raises(InputError, match="has nothing of"):
        clean_part([".."])
