"""bench, eval and exec, in containers and out."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import toolkit
from tests.marks import linux
from tests.waiting import wait_until

real = pytest.mark.real
QUICK = {"duration": 0.08}
LOOK = """
import json, os, sys, toolkit
model = toolkit.load(os.environ["TOOLKIT_MODEL"])
print(json.dumps([model.backend, model.threads, os.path.getsize(os.environ["TOOLKIT_MODEL_FILE"]),
                  sys.argv[1:], sys.stdin.read()]))
print("aside", file=sys.stderr)
open("made.txt", "w").close()
sys.exit(7)
"""


def ours(engine):
    """toolkit's containers, less those of other live processes, such as tests run in parallel."""
    family = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
    others = set(psutil.pids()) - family
    found = engine.client.api.containers(all=True, filters={"label": "toolkit.owner"})
    return [own for own in found if int(own["Labels"]["toolkit.owner"].split()[-1]) not in others]


@pytest.fixture
def tidy(engine, image):
    yield
    assert ours(engine) == []


@real
def test_eval_gives_the_same_result(tidy, colour_bundle, colours, tmp_path):
    data = shutil.copytree(colours.data, tmp_path / "a b,c:d $e")
    (data / "red" / "00.png").unlink()
    (data / "red" / "00.png").symlink_to(colours.data / "red" / "00.png")
    outside, inside = (
        toolkit.evaluate(colour_bundle.path, data, container=flag).to_json()
        for flag in (False, True)
    )
    assert (outside["runner"], inside["runner"]) == ("process", "container")
    assert inside["image"].startswith("sha256:")
    varying = {"image": None, "build": None}
    assert inside["rows"][0] | varying == outside["rows"][0] | varying
    assert inside.keys() == outside.keys()

    (data / "red" / "cut.png").write_bytes(b"no")
    with pytest.raises(toolkit.InputError) as caught:
        toolkit.evaluate(colour_bundle.path, data, container=True)
    assert f"{data}/red/cut.png" in str(caught.value)
    assert "/mnt/host" not in str(caught.value)


@real
def test_each_backends_container_keeps_within_its_limits(tidy, words):
    result = toolkit.bench(
        words.model, backend="onnxruntime,openvino", container=True, cpus=1.5, memory="1g", **QUICK
    )
    assert (result.machine.usable_cpus, result.machine.memory_limit_bytes) == (1, 1 << 30)
    assert [(row.threads, row.error, len(row.round_throughputs)) for row in result.rows] == [
        (1, None, 8)
    ] * 4
    assert len({row.image for row in result.rows}) == 2


@real
def test_an_image_is_measured_with_its_own_model(tidy, image, colours, cli):
    timed = cli(
        "bench", "--image", image.image, "--cpuset", "0", "--duration", "80ms", "--json"
    ).json
    assert (timed["image"], timed["machine"]["usable_cpus"]) == (image.id, 1)
    assert [(row["model"], row["variant"]) for row in timed["rows"]] == [("colours", "float")]
    assert toolkit.evaluate(None, colours.data, image=image.image).rows[0].value == 90
    cli("bench", "--image", image.image, "--backend", "openvino").refused(2, "holds onnxruntime")
    cli("bench", colours.model, "--image", image.base_image).refused(2, "not made by")


@real
def test_running_out_of_memory_is_called_that(tidy, colours, cli):
    ran = cli("bench", colours.model, "--container", "--memory", "200m", "--batch", 50_000)
    ran.refused(3, "ran out of memory", "200 MiB")


@real
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_no_container_outlives_an_interruption(tidy, engine, colours, colour_bundle, sent):
    command = [sys.executable, "-m", "toolkit", "bench", colours.model, "--container"]
    command += ["--duration", "1m"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        next(line for line in run.stderr if line.startswith("Timing"))
        assert ours(engine)
        run.send_signal(sent)
    if sent == signal.SIGKILL:
        wait_until(lambda: all(container["State"] != "running" for container in ours(engine)))
        # Any later use of the engine removes them. This image exists, so nothing is built.
        toolkit.build(colour_bundle.path)


@pytest.mark.parametrize(
    ("backend", "executor"),
    [
        ("onnxruntime", []),
        pytest.param("openvino", [], marks=real),
        pytest.param("onnxruntime", ["--container"], marks=real),
    ],
)
def test_exec(request, cli, colour_bundle, tmp_path, backend, executor):
    if executor:
        request.getfixturevalue("tidy")
    (script := tmp_path / "look.py").write_text(LOOK)
    (work := tmp_path / "work $here").mkdir()
    words = ["--json", "a b", "$HOME;'\"\n"]
    options = ["--model", colour_bundle.path, "--backend", backend, "--cpus", 1, *executor]
    ran = cli("exec", *options, "--", "python", script, *words, cwd=work, input="piped")
    assert (ran.code, ran.err.splitlines()[-1]) == (7, "aside")
    assert json.loads(ran.out) == [
        backend,
        1,
        colour_bundle.model_path.stat().st_size,
        words,
        "piped",
    ]
    assert (work / "made.txt").stat().st_uid == os.getuid()


@real
def test_a_script_has_no_network_and_cannot_change_the_model(tidy, cli, colour_bundle, tmp_path):
    script = 'ls /sys/class/net; touch "$TOOLKIT_MODEL/x"'
    options = ["--container", "--model", colour_bundle.path]
    ran = cli("exec", *options, "--", "sh", "-c", script, cwd=tmp_path, stdin=subprocess.DEVNULL)
    assert not [name for name in ran.out.split() if name.startswith(("eth", "en"))]
    assert (ran.code, "Read-only" in ran.err) == (1, True)


@linux
def test_limits_hold_without_a_container(words):
    allowed = os.sched_getaffinity(0)
    (row,) = toolkit.bench(words.model, variant="float", cpuset=str(max(allowed)), **QUICK).rows
    assert (row.threads, row.cpus) == (1, ((max(allowed),),))
    assert os.sched_getaffinity(0) == allowed
