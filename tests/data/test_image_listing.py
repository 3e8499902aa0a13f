from pathlib import Path

import pytest

from toolkit.data import Columns, class_indices, read_images
from toolkit.errors import InputError


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def listed(examples, root):
    return [str(Path(path).relative_to(root)) for path in examples.inputs]


def read_list(root, content, name="list.txt"):
    (root / name).write_text(content, "utf-8")
    return read_images(root / name)


def test_one_image_gets_an_absolute_path(tmp_path, monkeypatch):
    touch(tmp_path, "a.JPG")
    monkeypatch.chdir(tmp_path)
    examples = read_images(Path("a.JPG"))
    assert (examples.inputs, examples.labels) == ((str(tmp_path / "a.JPG"),), None)


def test_a_flat_folder_keeps_all_that_looks_like_an_image(tmp_path):
    touch(tmp_path, "b.png", "a.HEIC", "LICENSE", "._b.png", "__MACOSX/b.png", ".cache/c.jpg")
    (tmp_path / "download").write_bytes(b"\xff\xd8\xff\xe0")
    examples = read_images(tmp_path)
    assert (listed(examples, tmp_path), examples.labels) == (["a.HEIC", "b.png", "download"], None)


def test_class_folders(tmp_path, caplog):
    touch(tmp_path, "dog/2.jpg", "dog/1/deep.jpg", "cat/1.jpg", "README.md", "fish/notes.txt")
    examples = read_images(tmp_path)
    assert listed(examples, tmp_path) == ["cat/1.jpg", "dog/1/deep.jpg", "dog/2.jpg"]
    assert class_indices(examples, ["ant", "dog", "cat"], 3) == [2, 1, 1]
    assert "no images: 'fish'" in caplog.text


def test_links_are_followed_without_looping(tmp_path):
    touch(tmp_path, "data/cat/1.jpg", "elsewhere/2.jpg", "unrelated.jpg")
    data = tmp_path / "data"
    (data / "dog").symlink_to(tmp_path / "elsewhere")
    (data / "cat/root").symlink_to(data)
    (data / "cat/above").symlink_to(tmp_path)
    assert listed(read_images(data), data) == ["cat/1.jpg", "dog/2.jpg"]
    (data / "cat/gone.jpg").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match=r"gone\.jpg is a broken link"):
        read_images(data)


def test_loose_images_are_read_but_cannot_be_scored(tmp_path):
    touch(tmp_path, "cat/1.jpg", "loose.jpg")
    examples = read_images(tmp_path)
    assert len(examples) == 2
    with pytest.raises(InputError, match=r"outside its class folders.*loose\.jpg"):
        class_indices(examples.sample(1), ["cat"], 1)


def test_empty_and_missing_folders(tmp_path):
    touch(tmp_path, "cat/notes.txt")
    with pytest.raises(InputError, match="holds no images"):
        read_images(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        read_images(tmp_path / "none")


@pytest.mark.parametrize(
    "content",
    [
        "my pets/a 1.jpg tabby cat\nb.PNG photo\n",
        "path label\nmy pets\\a 1.jpg   tabby cat\r\n\r\nb.PNG photo",
        "my pets/a 1.jpg\ttabby cat\nb.PNG\tphoto\n",
        '"my pets/a 1.jpg","tabby cat"\n,\nb.PNG, photo,\n',
        "Label;Id;File Name\ntabby cat;1;my pets/a 1.jpg\nphoto;2;b.PNG\n",
        "image,breed\nmy pets/a 1.jpg,tabby cat\nb.PNG,photo\n",
    ],
)
def test_lists(tmp_path, content, caplog):
    touch(tmp_path, "my pets/a 1.jpg", "b.PNG")
    examples = read_list(tmp_path, content)
    assert listed(examples, tmp_path) == ["my pets/a 1.jpg", "b.PNG"]
    assert examples.labels == ("tabby cat", "photo")
    assert not caplog.text


def test_a_list_of_paths_only(tmp_path):
    touch(tmp_path, "a b.jpg", "c.jpg")
    examples = read_list(tmp_path, f"path\na b.jpg\n{tmp_path}/c.jpg\n")
    assert (listed(examples, tmp_path), examples.labels) == (["a b.jpg", "c.jpg"], None)


def test_paths_start_from_the_one_folder_beside_the_list(tmp_path):
    touch(tmp_path, "train/1.jpg", "train/2.jpg", "val/1.jpg")
    assert listed(read_list(tmp_path, "1.jpg 0\n2.jpg 0"), tmp_path) == [
        "train/1.jpg",
        "train/2.jpg",
    ]
    assert listed(read_list(tmp_path, "1.jpg 0", "val_labels.txt"), tmp_path) == ["val/1.jpg"]
    with pytest.raises(InputError, match="more than one folder beside it: train, val"):
        read_list(tmp_path, "1.jpg 0")
    with pytest.raises(InputError, match=r"line 2, .*val/2\.jpg"):
        read_list(tmp_path, "1.jpg 0\n2.jpg 0", "val_labels.txt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.jpg 0\n\nb.jpg 1\n", r"line 3, .*b\.jpg \(1 of 2 missing\)"),
        ("a.jpg 0\nTotal 1\n", "line 2, names no image"),
        ("Just some words.\n", "neither an image nor a list"),
    ],
)
def test_faults_in_a_list(tmp_path, content, message):
    touch(tmp_path, "a.jpg")
    with pytest.raises(InputError, match=message):
        read_list(tmp_path, content)


@pytest.mark.parametrize("part", ["val", "calib"])
def test_imagenet_folders_agree_with_their_lists(shared, part):
    root = shared / "data/imagenet"
    lines = (root / f"{part}_labels.txt").read_text().splitlines()
    expected = {str(root / part / line.split()[0]): int(line.split()[1]) for line in lines}
    assert len(expected) == 1000
    for source in (root / part, root / f"{part}_labels.txt"):
        examples = read_images(source)
        indices = class_indices(examples, None, 1000)
        assert dict(zip(examples.inputs, indices, strict=True)) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "file_name,text,label\nmore/b.jpg,Hi,dog\na.jpg,Ho,cat\n"),
        (
            "metadata.jsonl",
            '{"file_name": "more/b.jpg", "text": "Hi", "label": "dog"}\n'
            '{"file_name": "a.jpg", "text": "Ho", "label": "cat"}\n',
        ),
    ],
)
def test_a_folder_with_metadata(tmp_path, name, content, caplog):
    touch(root := tmp_path / "train", "a.jpg", "more/b.jpg", "c.jpg")
    (root / name).write_text(content)
    for folder in (root, tmp_path):
        examples = read_images(folder)
        assert (listed(examples, root), examples.labels) == (
            ["more/b.jpg", "a.jpg"],
            ("dog", "cat"),
        )
    assert "does not list: 'c.jpg'" in caplog.text
    examples = read_images(root, Columns(label="text", keep=("label",)))
    assert (examples.labels, examples.kept[0]) == (("Hi", "Ho"), {"label": "dog"})


@pytest.mark.parametrize("content", ["file_name,text\ncat/1.jpg,A pet\n", "camera,lens\nX,50\n"])
def test_class_folders_label_the_images_if_their_metadata_does_not(tmp_path, content):
    touch(tmp_path, "cat/1.jpg")
    (tmp_path / "metadata.csv").write_text(content)
    assert read_images(tmp_path).labels == ("cat",)
