"""Copying a Bundle into a build context, and out of an image's archive."""

import io
import tarfile
import tracemalloc

import pytest

import toolkit
from toolkit.backends import BACKENDS
from toolkit.bundle import Bundle
from toolkit.deploy import context
from toolkit.deploy.bases import Base
from toolkit.deploy.contents import Alternative, ImageModel, ImageSpec
from toolkit.deploy.dockerfile import DEFAULT_BASE_IMAGE
from toolkit.deploy.image import extract_files

WEIGHTS_BYTES = 32 << 20
NESTED = ("encoder/model.onnx", "decoder/model.onnx", "decoder/weights/data.bin")


@pytest.fixture
def model_files(colour_bundle, tmp_path, monkeypatch):
    """The model's part of a context, for a Bundle that has sub-folders and a large file."""
    folder = tmp_path / "bundle"
    for name in NESTED:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    with (folder / NESTED[-1]).open("r+b") as weights:
        weights.truncate(WEIGHTS_BYTES)
    info = colour_bundle.info.model_copy(update={"files": dict.fromkeys(NESTED, "")})
    bundle = Bundle(folder, info)
    here = (toolkit.detect(),)
    model = ImageModel((Alternative(bundle, BACKENDS["onnxruntime"], here),))
    spec = ImageSpec(here, DEFAULT_BASE_IMAGE, (model,))
    monkeypatch.setattr(context, "wheels_for", lambda *_: tmp_path / "no wheels")
    files = context.assemble(spec, Base("3.12", 36))
    return {name: item for name, item in files.items() if name.startswith("model/")}


def test_nested_and_large_files_are_streamed_in_and_out(model_files, tmp_path):
    tracemalloc.start()
    try:
        context.digest(model_files)
        context.write_folder(model_files, tmp_path / "context")
        with (tmp_path / "context.tar").open("wb") as stream:
            context.write_tar(model_files, stream)
        with tarfile.open(tmp_path / "context.tar") as archive:
            extract_files(archive, tmp_path / "extracted")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < WEIGHTS_BYTES / 4
    for copy in (tmp_path / "context" / "model", tmp_path / "extracted"):
        assert (copy / "bundle.json").is_file()
        for name in NESTED:
            assert (copy / name).read_bytes() == (tmp_path / "bundle" / name).read_bytes()


def test_only_regular_files_inside_the_folder_are_extracted(tmp_path):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        link = tarfile.TarInfo("model/link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        for name in ("model", "model/../outside", "model/link/inside", "model/kept"):
            archive.addfile(tarfile.TarInfo(name))
    stream.seek(0)
    with tarfile.open(fileobj=stream) as archive:
        extract_files(archive, tmp_path / "out")
    found = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*"))
    assert found == ["out", "out/kept", "out/link", "out/link/inside"]
