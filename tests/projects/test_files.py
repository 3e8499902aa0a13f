"""Reading and writing toolkit.toml and toolkit.lock, and their schemas."""

import json
import re
import tomllib
from pathlib import Path

import jsonschema
import pytest

import toolkit
from toolkit.errors import InputError
from toolkit.models.spec import ModelSpec
from toolkit.projects.project_file import ModelSettings, read_project
from toolkit.projects.schemas import FOLDER

GOOD = """\
# max_dorp is spelt wrongly only in this comment.
targets = ["zen3"]

[models.first]
source = "resnet50"
task_options = { max_dorp = 1 }

[models."second.v2"]
source = "minilm"
data = "größe.csv"
max_drop = 2
"""


def read(folder, text, encoding="utf-8"):
    (folder / "toolkit.toml").write_bytes(text.encode(encoding))
    return read_project(folder).file


def schema(name):
    return jsonschema.Draft202012Validator(json.loads((FOLDER / f"{name}.schema.json").read_text()))


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("max_drop = 2", "max_dorp = 2", 11, "Did you mean 'max_drop'"),
        ("max_drop = 2", "max-drop = 2", 11, "Did you mean 'max_drop'"),
        ('source = "minilm"', 'sorce = "minilm"', 9, "Did you mean 'source'"),
        ("targets", "target", 2, "Did you mean 'targets'"),
        ("[models.first]", "[model.first]", 4, "Did you mean 'models'"),
        ("max_drop = 2", '[image]\n"tag" = [\n"a",\n]', 12, "Did you mean 'tags'"),
        ("max_drop = 2", 'targets = ["zen4"]', 11, "belongs at the top"),
        ('source = "minilm"\n', "", 8, "'source' is missing"),
        ("max_drop = 2", 'goal = "thruput"', 11, "Did you mean 'throughput'"),
        ("max_drop = 2", 'variant = "int-8"', 11, "Did you mean 'int8'"),
        ("max_drop = 2", 'max_drop = "2"', 11, "valid number"),
        ("max_drop = 2", "max_drop = nan", 11, "finite"),
        ("max_drop = 2", "max_drop = -1", 11, "greater than or equal to 0"),
        ("max_drop = 2", "budget = 900", 11, "a time with a unit"),
        ('["zen3"]', '"zen3"', 2, "a list in brackets"),
        ('data = "größe.csv"', "", 11, "max_drop cannot be checked"),
        ("max_drop = 2", "prune = 0.3", 11, "Add variant"),
        ("max_drop = 2", 'variant = "int8"\nmax_changed = 2', 12, "turns the search off"),
        ("second.v2", "../up", 8, "a name of letters"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, old, new, line, words):
    with pytest.raises(InputError, match=rf"toolkit.toml, line {line}: .*{re.escape(words)}"):
        read(tmp_path, GOOD.replace(old, new))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("format_version = 2\nnew_key = 1", "format version 2.*Upgrade"),
        ("targets = []", "'models' is missing"),
        ("[models.a]\nsource = resnet50", "not valid TOML.*line 2"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * 2**21, "over the limit"),
    ],
    ids=range(5),
)
def test_a_file_that_cannot_be_used(tmp_path, text, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_reads_the_same(tmp_path, encoding):
    assert read(tmp_path, GOOD.replace("\n", "\r\n"), encoding) == read(tmp_path, GOOD)


def test_the_shipped_schemas_refuse_what_toolkit_does():
    for name in ("project", "lock"):
        jsonschema.Draft202012Validator.check_schema(schema(name).schema)
    schema("project").validate(tomllib.loads(GOOD))
    for old, new in (("max_drop", "max_dorp"), ("max_drop = 2", 'budget = "2"'), ("d.v2", "d v2")):
        assert not schema("project").is_valid(tomllib.loads(GOOD.replace(old, new)))


def test_every_option_that_describes_a_model_is_a_key():
    options = vars(ModelSpec()).keys() - {"model", "commit", "has_array_inputs"}
    assert options <= ModelSettings.model_fields.keys()


def test_the_manual_names_every_key_and_its_example_is_valid(tmp_path):
    page = (Path(__file__).parents[2] / "docs/projects.md").read_text()
    example = read(tmp_path, re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    for key in (*ModelSettings.model_fields, *type(example.image).model_fields):
        assert f"`{key}`" in page


def test_init_writes_a_project_whose_comments_can_be_turned_on(cli, colours, tmp_path):
    (tmp_path / "sub").mkdir()
    (odd := tmp_path / 'my "net" é.onnx').write_bytes(colours.model.read_bytes())
    models = [odd.name, "resnet50", "owner/resnet50"]
    cli("init", *models, "--output", "sub", "--target", "zen3", "--json", cwd=tmp_path).json  # noqa: B018
    text = (tmp_path / "sub/toolkit.toml").read_text()
    schema("project").validate(tomllib.loads(text))
    found = read_project(tmp_path / "sub").file
    assert {name: own.source for name, own in found.models.items()} == {
        "my-net": f"../{odd.name}",
        "resnet50": "resnet50",
        "resnet50-2": "owner/resnet50",
    }
    assert (found.targets, found.image) == (["zen3"], None)
    turned_on = re.sub(r"(?m)^# (?!variant)(\w+ = |\[image\])", r"\1", text)
    assert read(tmp_path, turned_on).image.sbom
    cli("init", "minilm", cwd=tmp_path).refused(2, "already exists", "--force")


def test_init_takes_keys_and_refuses_what_apply_would(colours, tmp_path):
    keys = {"data": colours.data, "max_drop": 2, "budget": 90, "shapes": {"x.1": (1, 3)}}
    path = toolkit.init(colours.model, output=tmp_path, tags="net:1", **keys, **colours.description)
    file = read_project(path).file
    given = file.models["colours"].given()
    assert (given["budget"], given["shapes"], file.image.tags) == (
        "90s",
        {"x.1": [1, 3]},
        ["net:1"],
    )
    assert Path(given["labels"]) == colours.description["labels"]
    for model, more, words in (
        ("resnet5", {}, "Did you mean 'resnet50'"),
        ("gone.onnx", {}, "no file or folder"),
        ("resnet50", {"data": "gone.csv"}, "Check --data"),
        ("resnet50", {"goal": "speed"}, "not written: models.resnet50.goal"),
        ("resnet50", {"target": "zen44"}, "zen4"),
    ):
        with pytest.raises(InputError, match=words):
            toolkit.init(model, output=tmp_path / "other.toml", **more)
    assert [own.name for own in tmp_path.iterdir()] == ["toolkit.toml"]
