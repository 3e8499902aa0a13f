"""The commands that the README and the tutorial show, on tiny models under the names shown."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests import tiny
from tests.deploy.conftest import engine  # noqa: F401

ROOT, BIN = Path(__file__).parents[1], Path(sys.executable).parent


def shown(page, language):
    """All the code in that language on a page of the manual."""
    return "".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def with_short_budget(script):
    """Nothing that is checked here depends on how far tune's search gets."""
    return re.sub(r"^toolkit tune .*", r"\g<0> --budget 40s", script, flags=re.MULTILINE)


@pytest.fixture
def one_cpu():
    """Keep the commands on one CPU, so that the tutorial's speed gate can stay in force.

    Other tests load the machine. That stalls models whose threads wait for each other, and some
    more than others. Models of one thread each, which take turns on one CPU, are slowed alike.
    """
    if not hasattr(os, "sched_setaffinity"):
        pytest.skip("needs Linux")
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(allowed)])
    yield
    os.sched_setaffinity(0, allowed)


@pytest.fixture
def run(tmp_path, colours, twins):
    """Run a command in a folder that holds the models and the data that the manual names."""
    net = tiny.colour_net()
    for axis in net.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_value = 224
    tiny.save(net, tmp_path / "net.onnx")
    shutil.copy(colours.description["labels"], tmp_path / "classes.txt")
    for index in range(60):
        part, colour = ("train", "val")[index % 2], tiny.COLOURS[index % 3]
        tiny.write_photo(tmp_path / part / colour / f"{index}.png", colour, index)
    tiny.write_photo(tmp_path / "cat.jpg", "green", 60)
    for name in ("dev.tsv", "reviews.csv"):
        shutil.copy(twins.data, tmp_path / name)
    (tmp_path / "train.tsv").write_text(
        "text\n" + twins.data.with_name("unlabelled.txt").read_text()
    )
    # With no convolution it needs no activation ranges, which the real entry brings with it.
    nodes = [
        tiny.node("GlobalAveragePool", ["image"], ["pooled"]),
        tiny.node("Flatten", ["pooled"], ["flat"]),
        tiny.node("MatMul", ["flat", "spread"], ["wide"]),
        tiny.node("Relu", ["wide"], ["positive"]),
        tiny.node("MatMul", ["positive", "mix"], ["mixed"]),
        tiny.node("Relu", ["mixed"], ["kept"]),
        tiny.node("MatMul", ["kept", "head"], ["scores"]),
    ]
    weights = {"spread": np.eye(3, 128), "mix": np.eye(128), "head": 4 * np.eye(128, 3)}
    ends = {"image": ["batch", 3, 224, 224]}, {"scores": ["batch", 3]}
    tiny.save(tiny.build(nodes, *ends, weights), tmp_path / "plain.onnx")
    (tmp_path / "resnet50.toml").write_text(
        'path = "plain.onnx"\npreprocess = "imagenet"\nlabels = "classes.txt"\n'
    )
    fields = {"path": twins.model, **twins.description}
    (tmp_path / "distilbert-sst2.toml").write_text(
        "".join(f"{key} = '{value}'\n" for key, value in fields.items())
    )
    env = {"PATH": f"{BIN}:{os.environ['PATH']}", "TOOLKIT_ZOO": str(tmp_path), "no_proxy": "*"}

    def run(*command):
        options = {"cwd": tmp_path, "env": os.environ | env, "start_new_session": True}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
            try:
                out = process.communicate(timeout=900)[0]
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == 0, out
        return out

    return run


@pytest.mark.real
def test_the_demo(cli):
    """`make demo` runs in the tests' environment, in place of one that it would set up."""
    ran = cli(
        "demo", f"BIN={BIN}", "-o", ".venv/has-base", "VENV=.venv", program=["make"], cwd=ROOT
    )
    assert ran.code == 0, ran.err
    assert "float" in ran.out and "int8" in ran.out


@pytest.mark.real
def test_the_readme(run, engine, tmp_path):  # noqa: F811
    assert "green" in run("bash", "-exc", with_short_budget(shown("README.md", "sh")))
    assert (tmp_path / "scores.parquet").exists()
    engine.client.images.remove("sentiment:1")
    assert run("python", "-c", shown("README.md", "python")).count("'label'") == 2


@pytest.mark.real
@pytest.mark.usefixtures("one_cpu")
def test_the_tutorial(run, engine, tmp_path):  # noqa: F811
    # The tests' engine has no bridge to publish a port through.
    script = shown("docs/tutorial.md", "sh").replace(
        "--publish 127.0.0.1:8998:8998 net:1",
        "--network host net:1 toolkit serve /opt/toolkit/model --host 127.0.0.1",
    )
    assert "--publish" not in script
    assert "toolkit compare net tuned\n" in script
    # A container that has this name already is someone else's, and must not be removed.
    assert not engine.client.containers.list(all=True, filters={"name": "^/?net$"})
    try:
        out = run("bash", "-exc", with_short_budget(script))
    finally:
        for left in engine.client.containers.list(all=True, filters={"name": "^/?net$"}):
            left.remove(force=True)
    engine.client.images.remove("net:1")
    engine.client.images.remove("net:2")
    assert (tmp_path / "toolkit.lock").is_file()
    assert '{"predictions":[[{"label":"green"' in out
    assert "Speed against accuracy" in (tmp_path / "report.html").read_text()
    assert next(yaml.safe_load_all((tmp_path / "net.yaml").read_text()))["spec"]["replicas"] == 2


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.stem
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own).replace(" ", "-") for own in titles]


def test_the_processor_in_the_manual_is_the_example():
    assert (
        (ROOT / "examples/fastestdet.py")
        .read_text()
        .endswith(shown("docs/own-processor.md", "python"))
    )
