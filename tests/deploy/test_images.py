"""A real engine, a real registry and real builders."""

import io
import json
import os
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pyarrow.parquet
import pytest

import toolkit
from tests import tiny, vision
from tests.marks import without_vnni
from tests.waiting import wait_until
from tests.workbooks import write_xlsx
from toolkit.backends import BACKENDS
from toolkit.deploy import context as contexts
from toolkit.deploy import wheels
from toolkit.deploy.bases import Base
from toolkit.deploy.contents import ImageSpec
from toolkit.deploy.dockerfile import base_image_named
from toolkit.deploy.image import build_image, copy_bundle_out
from toolkit.errors import SystemFault

pytestmark = pytest.mark.real

ODD_NAME = "a \"b\" $HOME `c` 'd'\nRUN exit 1 \\"


def layers(engine, built):
    return engine.client.images.get(built.id).attrs["RootFS"]["Layers"]


def test_an_image_serves_its_model_as_an_ordinary_user(engine, image, docker_run):
    assert docker_run(image.id, ["id", "-u"]).stdout == "10001\n"
    options = {"detach": True, "network_mode": "none", "user": "4321:4321"}
    # The image's own health check, run more often than every ten seconds.
    container = engine.client.containers.run(image.id, healthcheck={"interval": 10**9}, **options)
    try:
        wait_until(lambda: container.reload() or container.health == "healthy", 90)
        container.stop()
        assert container.wait(timeout=30)["StatusCode"] == 0
        assert b"Serving colours" in container.logs()
    finally:
        container.remove(force=True)


def test_an_image_serves_a_detector_with_its_own_processor(engine, tmp_path):
    (tmp_path / "mine.py").write_text(vision.PROCESSORS)
    model = vision.cell_segmenter(tmp_path / "net.onnx")
    photo = list(vision.squares(tmp_path / "val"))[2]
    processor = f"{tmp_path / 'mine.py'}:Cells"
    built = toolkit.build(model, variant="float", processor=processor, tags="toolkit-test:own")
    tmp_path.chmod(0o755)
    options = {"detach": True, "network_mode": "none", "volumes": [f"{photo.parent}:/d:ro"]}
    container = engine.client.containers.run(built.id, healthcheck={"interval": 10**9}, **options)
    script = "import sys, urllib.request as r\n"
    script += "print(r.urlopen(sys.argv[1], open(sys.argv[2], 'rb').read()).read().decode())"
    url = "http://127.0.0.1:8998/v1/models/net:predict"
    try:
        wait_until(lambda: container.reload() or container.health == "healthy", 90)
        answer = container.exec_run(["python", "-c", script, url, f"/d/{photo.name}"]).output
    finally:
        container.remove(force=True)
    (found,) = json.loads(answer)["predictions"]
    assert len(found) == 2 and found[0].keys() == {"label", "score", "box"}


def test_an_image_holds_one_engine_and_generates(engine, docker_run):
    built = toolkit.build("t5-small", variant="float", tags="toolkit-test:t5")
    script = "toolkit run /opt/toolkit/model 'The house is wonderful.'"
    script += "; ls /opt/toolkit/venv/lib/*/site-packages"
    answer, *packages = docker_run(built.id, ["sh", "-c", script]).stdout.splitlines()
    assert answer == "Das Haus ist wunderbar."
    assert {"ctranslate2", "onnxruntime_genai", "torch"} & set(packages) == {"ctranslate2"}


def test_it_holds_no_compiler_installer_or_gpu_package(image, docker_run):
    script = "command -v g++ gcc; ls /opt/toolkit/venv/lib/*/site-packages"
    found = docker_run(image.id, ["sh", "-c", script]).stdout.lower().split()
    assert "onnxruntime" in found
    assert not [name for name in found if name.startswith(("/", "pip", "nvidia", "cuda", "torch"))]


@pytest.mark.parametrize("limit", [{"nano_cpus": 10**9}, {"cpuset_cpus": "0"}])
def test_threads_are_fitted_at_start(image, docker_run, limit):
    script = "import os, toolkit as t; e = os.environ\n"
    script += "print(e['OMP_NUM_THREADS'], t.load(e['TOOLKIT_MODEL']).threads)"
    assert docker_run(image.id, ["python", "-c", script], **limit).stdout == "1 1\n"


def test_commands_inside_read_every_format_and_say_how_to_add_parquet(image, docker_run, tmp_path):
    tiny.write_photo(tmp_path / "a.png", "red")
    write_xlsx(tmp_path / "list.xlsx", photos=[["image"], ["a.png"]])
    (tmp_path / "list.csv.zst").write_bytes(pyarrow.compress(b"image\na.png\n", "zstd", True))
    pyarrow.parquet.write_table(pyarrow.table({"image": ["a.png"]}), tmp_path / "list.parquet")
    tmp_path.chmod(0o755)

    def run(*names):
        command = ["toolkit", "run", "/opt/toolkit/model", "--json", *(f"/d/{n}" for n in names)]
        return docker_run(image.id, command, volumes=[f"{tmp_path}:/d:ro"])

    ran = run("list.xlsx", "list.csv.zst")
    assert [own["label"] for own in json.loads(ran.stdout)["predictions"]] == ["red"] * 2
    assert "toolkit build --with-parquet" in run("list.parquet").stderr


def test_unchanged_inputs_build_nothing(image, colour_bundle, cli):
    again = cli(
        "build", colour_bundle.path, "--tag", "toolkit-test:a", "--tag", "toolkit-test", "--json"
    )
    assert (again.json["image"], again.json["digest"]) == ("toolkit-test:a", image.id)
    assert again.json["tags"] == ["toolkit-test:a", "toolkit-test:latest"]
    assert again.err == ""


@pytest.fixture(scope="module")
def odd_bundle(colour_bundle, tmp_path_factory):
    """A Bundle with a sub-folder, and with a name that is full of a Dockerfile's syntax."""
    folder = tmp_path_factory.mktemp("odd")
    model = tiny.save(tiny.text_net(), folder / f"{ODD_NAME}.onnx")
    bundle = toolkit.get(model, variant="float").bundle
    return bundle.with_components(folder / "bundle", {"encoder": colour_bundle})


@pytest.fixture(scope="module")
def odd_image(engine, odd_bundle):
    return toolkit.build(odd_bundle.path)


def test_a_bundle_with_sub_folders_comes_out_whole(engine, odd_bundle, odd_image, tmp_path):
    copy = copy_bundle_out(engine, odd_image.id, tmp_path)
    assert "encoder/model.onnx" in copy.info.files
    assert copy.checksum == odd_bundle.checksum


def test_a_new_model_changes_only_the_last_layer_and_its_name_stays_text(engine, image, odd_image):
    assert layers(engine, odd_image)[:-1] == layers(engine, image)[:-1]
    assert layers(engine, odd_image)[-1] != layers(engine, image)[-1]
    labels = engine.client.images.get(odd_image.image).labels
    assert labels["org.opencontainers.image.title"] == ODD_NAME.replace("\n", " ")


def test_images_that_are_built_at_the_same_time_share_their_packages(engine, colours, words):
    # The engine has no cached layer for a base that it has not seen.
    recipe = f"FROM {base_image_named(None)}\nENV RUN={uuid.uuid4()}"
    base = "localhost/toolkit-test:new-base"
    engine.client.images.build(fileobj=io.BytesIO(recipe.encode()), tag=base, rm=True)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(
            partial(toolkit.build, base_image=base), [colours.model, words.model]
        )
    assert layers(engine, first)[:-1] == layers(engine, second)[:-1]


def test_an_image_runs_a_cascade(engine, cascade_bundle, docker_run):
    texts = ["food1 food2 food3 food4", "law1 law2 law3 law4"]
    command = ["toolkit", "run", "/opt/toolkit/model", "--json", *texts]
    ran = docker_run(toolkit.build(cascade_bundle.path).id, command)
    found = [(own["label"], own["stage"]) for own in json.loads(ran.stdout)["predictions"]]
    assert found == [("food", "exit"), ("law", "model")]


@without_vnni
def test_an_image_for_another_cpu_says_so(image, words, docker_run, cli):
    wide = toolkit.build(words.model, variant="int8", target="zen4")
    done = docker_run(wide.id, None)
    assert done.returncode == 3
    assert "is for zen4" in done.stderr
    assert "VNNI" in done.stderr
    cli("bench", "--image", wide.image).refused(3, "is for zen4")


def test_push_uses_dockers_credentials(image, colour_bundle, service, engine, cli, tmp_path):
    tag = f"{service('TOOLKIT_TEST_REGISTRY')}/colours:1"
    arguments = ("build", colour_bundle.path, "--tag", tag, "--push", "--json")
    (tmp_path / "config.json").write_text("{}")
    cli(*arguments, env={"DOCKER_CONFIG": str(tmp_path)}).refused(3, "docker login")
    digest = cli(*arguments).json["digest"]
    engine.client.images.remove(tag)
    assert engine.client.images.pull(f"{tag.rpartition(':')[0]}@{digest}").id == image.id


def test_a_missing_base_image(engine, service, cli):
    absent = f"{service('TOOLKIT_TEST_REGISTRY')}/absent:1"
    cli("build", "--base-image", absent).refused(2, absent, "--base-image")


def test_a_failure_shows_the_step_and_its_output(engine, image, monkeypatch):
    real = contexts.assemble

    def with_a_changed_wheel(spec, base):
        files = dict(real(spec, base))
        name = next(name for name in files if name.startswith("wheels/click"))
        return files | {name: files[name].read_bytes() + b"\0"}

    monkeypatch.setattr(contexts, "assemble", with_a_changed_wheel)
    spec = ImageSpec.bare(BACKENDS["onnxruntime"], [toolkit.detect()], base_image_named(None))
    with pytest.raises(SystemFault, match=r"(?s)failed at Step \d+.*RUN.*DO NOT MATCH THE HASHES"):
        build_image(engine, spec)


def test_a_docker_context_is_honoured(image, colour_bundle, service, cli, tmp_path):
    env = {"DOCKER_CONFIG": str(tmp_path), "DOCKER_HOST": ""}
    (tmp_path / "config.json").write_text("{}")
    create = ["context", "create", "mine", "--docker", f"host={service('DOCKER_HOST')}"]
    assert cli(*create, program=["docker"], env=env).code == 0
    arguments = ("build", colour_bundle.path, "--json")
    assert cli(*arguments, env=env | {"DOCKER_CONTEXT": "mine"}).json["id"] == image.id
    cli(*arguments, env=env | {"DOCKER_CONTEXT": "other"}).refused(3, "no Docker context")


@pytest.fixture(scope="module")
def context(engine, colour_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("context") / ODD_NAME
    previous = os.umask(0o077)
    try:
        toolkit.build(colour_bundle.path, context=folder)
    finally:
        os.umask(previous)
    return folder


@pytest.mark.parametrize("builder", ["docker", "podman"])
def test_a_context_builds_offline_with_buildkit_and_podman(context, builder, service):
    service("TOOLKIT_TEST_PODMAN" if builder == "podman" else "TOOLKIT_TEST_REGISTRY")
    env, name = os.environ | {"DOCKER_BUILDKIT": "1"}, "localhost/toolkit-test:context"
    # In Docker's format, Podman's layers serve as the cache for the build through its socket.
    layers = ["--format", "docker"] if builder == "podman" else []
    build = [builder, "build", *layers, "--network", "none", "--tag", name, "."]
    subprocess.run(build, env=env, cwd=context, check=True)
    bench = ["toolkit", "bench", "/opt/toolkit/model", "--duration", "80ms", "--json"]
    printed = subprocess.check_output([builder, "run", "--rm", "--network", "none", name, *bench])
    assert json.loads(printed)["rows"][0]["model"] == "colours"


def test_a_context_is_locked_and_names_no_source(context, session_home):
    lock = (context / "wheels/requirements.txt").read_text().splitlines()[:-1]
    assert len(lock) == len(list(context.glob("wheels/*-*.whl")))
    assert all("==" in line and "--hash=sha256:" in line for line in lock)
    text = "".join(lock) + (context / "Dockerfile").read_text()
    assert "://" not in text
    assert str(session_home) not in text


def test_podmans_socket_builds_and_measures(colour_bundle, colours, service, cli):
    env = {"DOCKER_HOST": service("TOOLKIT_TEST_PODMAN")}
    ran = cli("eval", colour_bundle.path, "--data", colours.data, "--container", "--json", env=env)
    assert (ran.json["runner"], ran.json["rows"][0]["value"]) == ("container", 90)


def test_wheels_are_for_the_images_python_and_architecture_not_the_hosts(monkeypatch):
    monkeypatch.setattr(wheels, "WORKER_PACKAGES", ("pillow>=11",))
    build = replace(BACKENDS["onnxruntime"].build, packages=("psutil>=6",))
    folder = wheels.gather_wheels(build, Base("3.13", 36), "aarch64", with_parquet=True)
    names = [path.name for path in folder.glob("*.whl") if "none-any" not in path.name]
    assert next(name for name in names if name.startswith("pillow")).count("cp313") == 2
    assert any(name.startswith("pyarrow") for name in names)
    assert all("aarch64" in name or name == "pip.whl" for name in names)
    shutil.rmtree(folder)
