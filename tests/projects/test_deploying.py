"""A project's image, `serve` and `kube` on a project, and the example workflow's gates."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import toolkit
from tests.deploy.conftest import docker_run, engine  # noqa: F401
from tests.inline_jobs import inline_jobs  # noqa: F401
from tests.projects.folders import actions, edit, lock_of, table, write_project
from tests.serving.servers import ask, running
from toolkit.backends import BACKENDS
from toolkit.builds import pip
from toolkit.builds.pins import pinned
from toolkit.errors import InputError

TAG = "localhost/toolkit-test:project"
WORKFLOW = Path(__file__).parents[2] / "examples/build-images.yml"


@pytest.fixture
def folder(tmp_path, twins, colours):
    (folder := tmp_path / "project").mkdir()
    return write_project(
        folder,
        'targets = ["haswell", "zen4"]',
        table(folder, "text", twins, variant="int8"),
        table(folder, "photos", colours),
        f'[image]\ntags = ["{TAG}"]\n',
    )


def test_serve_takes_the_project_and_refuses_a_stale_lock(folder, colours, cli):
    toolkit.apply(folder, image=False)
    with running(folder) as (_, url, _):
        photo = next(colours.data.glob("green/*")).read_bytes()
        _, answer = ask(url, "/v1/models/photos:predict", photo)
        assert answer["predictions"][0][0]["label"] == "green"
        assert ask(url, "/v1/models/text:predict", {"instances": ["good"]})[0] == 200
    cli("serve", "--variant", "int8", cwd=folder).refused(2, "--variant is not for a project")
    edit(folder / "photos/labels.txt", "green", "olive")
    cli("serve", cwd=folder).refused(2, "out of date", "photos/labels.txt")


def test_kube_describes_the_projects_image(folder, cli):
    ran = cli("kube", "--replicas", "2", cwd=folder)
    assert ran.code == 0, ran.err
    (container,) = next(yaml.safe_load_all(ran.out))["spec"]["template"]["spec"]["containers"]
    assert container["image"] == TAG
    assert "--name=text,photos" in container["args"]
    with pytest.raises(InputError, match="--target is not for a project"):
        toolkit.kube(folder, target="zen3")


def test_the_image_is_built_when_it_changes_and_locks_its_packages(folder, engine, docker_run):  # noqa: F811
    def layers():
        return engine.local_image(TAG).attrs["RootFS"]["Layers"]

    with (folder / "toolkit.toml").open("a") as file:
        file.write('sbom = "out/sbom.json"\n')
    try:
        assert toolkit.apply(folder).image.action == "build"
        assert not toolkit.apply(folder, locked=True).changed
        before = layers()
        edit(folder / "photos/labels.txt", "green", "olive")
        result = toolkit.apply(folder)
        assert actions(result) == {"text": "none", "photos": "get"}
        assert result.image.reasons == ("the model photos changed",)
        assert len(set(layers()) - set(before)) == 1
        assert json.loads((folder / "out/sbom.json").read_text())["bomFormat"] == "CycloneDX"

        lock = lock_of(folder)
        ran = docker_run(TAG, ["python", "-c", "import numpy; print(numpy.__version__)"])
        assert ran.stdout.strip() == lock["image"]["packages"]["numpy"], ran.stderr
        locked = (folder / "toolkit.lock").read_text()
        lock["image"]["packages"]["numpy"] = "2.0.0"
        (folder / "toolkit.lock").write_text(json.dumps(lock))
        assert toolkit.apply(folder, dry_run=True).image.reasons == ("the lock has other packages",)
        (folder / "toolkit.lock").write_text(locked)
    finally:
        if engine.local_image(TAG):
            engine.client.images.remove(TAG)
    planned = toolkit.apply(folder, dry_run=True).image
    assert planned.reasons == ("the container engine no longer has it",)


@pytest.mark.real
@pytest.mark.parametrize(("wanted", "version"), [("six", "1.15.0"), ("six==1.16.0", "1.16.0")])
def test_a_download_keeps_to_a_pin_unless_another_version_is_asked_for(tmp_path, wanted, version):
    with pinned({"six": "1.15.0"}):
        pip.download(BACKENDS["onnxruntime"].build, tmp_path, [wanted], [], lambda *_: None)
    assert [own.name.split("-")[:2] for own in tmp_path.glob("*.whl")] == [["six", version]]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
def test_the_workflows_gates_fail_or_warn_and_never_pass_in_silence(tmp_path, twins):
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["image"]["steps"]
    gates = "\n".join(own["run"] for own in steps if own.get("name", "").startswith("Gate on"))
    (folder := tmp_path / "repository").mkdir()

    def commit():
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], [*identity, "commit", "--allow-empty", "-m", "a"]):
            subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)

    def run(base="HEAD^"):
        commit()
        (temporary := tmp_path / f"run-{len(list(tmp_path.iterdir()))}").mkdir()
        env = {"RUNNER_TEMP": temporary, "GITHUB_STEP_SUMMARY": temporary / "summary", "BASE": base}
        env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        options = {"cwd": folder, "env": os.environ | env, "capture_output": True, "text": True}
        done = subprocess.run(["bash", "-eo", "pipefail", "-c", gates], **options)
        return done.returncode, done.stdout + done.stderr

    write_project(folder, table(folder, "text", twins, data=twins.data, variant="float"))
    commit()
    code, said = run()
    assert code == 2 and "is not locked" in said
    toolkit.apply(folder)
    code, said = run()
    assert code == 0 and "::warning::The commit before has no toolkit.lock" in said
    code, said = run("1" * 40)
    assert code != 0 and "1" * 40 in said

    # This model passes its own wide budget, and is far worse than the one before it.
    (few := folder / "few.txt").write_text("\n".join(twins.data.read_text().split()[2:66]))
    keys = {"variant": "pruned", "prune": 0.8, "calibration": few, "max_drop": 90}
    toolkit.apply(write_project(folder, table(folder, "text", twins, data=twins.data, **keys)))
    code, said = run()
    assert code == 1 and "drop" in said, said
