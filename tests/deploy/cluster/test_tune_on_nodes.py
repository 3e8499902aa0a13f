"""`tune --kube` on a real control plane, with images that pass through a real registry."""

import shlex

import pytest
from toolkit.deploy.planning import ImageOptions, image_specs

from tests import tiny
from tests.tuning.timings import (
    AMPLE_BUDGET,
    only_plain_int8,
    run_in_this_process,
    scripted_timings,
)
from toolkit.bundle import open_bundle
from toolkit.execution import cluster as clusters
from toolkit.hardware import Machine
from toolkit.models.tuned import machine_kind


@pytest.mark.filterwarnings("ignore:On .*(busy|copy)")
def test_each_kind_of_node_gets_a_bundle_that_the_image_chooses_there(
    cluster, service, engine, colours, tmp_path, monkeypatch
):
    monkeypatch.setattr(clusters, "_SCHEDULING_SECONDS", 1)
    cluster.add_node("m7.large")
    cluster.add_node("tiny", cpus=0)
    name, output = f"{service('TOOLKIT_TEST_REGISTRY')}/fleet", tmp_path / "tuned models"
    data = "--data", colours.data, "--calibration", tmp_path / "calibration"
    for index in range(6):
        tiny.write_photo(tmp_path / f"calibration/{index}.png", tiny.COLOURS[index % 3], 50 + index)
    search = "--backend=onnxruntime", "--no-cascade", "--max-drop=40", f"--budget={AMPLE_BUDGET}s"
    kube = "--kube", "--image", f"{name}:1", "--namespace", cluster.namespace, "--cpus=1"
    with scripted_timings(), only_plain_int8():
        ran = run_in_this_process(
            "tune", colours.model, *colours.flags, *data, *search, *kube, "--output", output
        )
    assert ran.code == 0, ran.out + ran.err
    assert "tiny: It cannot be scheduled" in ran.out
    assert (cluster.jobs(), engine.client.images.list(f"{name}:1")) == ([], [])
    images = [pod["spec"]["containers"][0]["image"] for pod in cluster.pods.values()]
    assert len({engine.client.images.get_registry_data(own).id for own in images}) == 2

    folder = output / "nodes/m7-large"
    command = ["toolkit", "build", str(folder), "--tag", f"{name}:1", "--push"]
    assert shlex.split(ran.out.splitlines()[-1]) == command
    tuning = open_bundle(folder).info.tuning
    node = Machine.from_json(tuning.evidence["machine"])
    assert (node.cpu_quota, tuning.threads, tuning.machine_kind) == (1, 1, machine_kind(node))
    rows = {row["variant"]: row for row in tuning.evidence["candidates"]}
    assert rows.keys() == {"float", "int8"}
    assert rows["int8"]["throughput"] > 0 < rows["int8"]["confirmed"]["samples"]

    (spec,) = image_specs(ImageOptions.from_arguments([output, folder], {}))
    chosen = spec.choices_of(spec.models[0]).choose(node).choice
    assert chosen.tuned_on.machine_kind == tuning.machine_kind
