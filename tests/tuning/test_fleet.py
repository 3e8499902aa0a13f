"""`tune --kube` without a cluster: each Job runs in this process, on its image's files."""

import json
import os
import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest
from pydantic import TypeAdapter

import toolkit
from tests import vision
from tests.tuning.timings import (
    AMPLE_BUDGET,
    brief_timings,
    only_plain_int8,
    scripted_timings,
    without_search,
)
from toolkit.bundle import open_bundle, write_info
from toolkit.deploy.planning import ImageOptions, image_specs
from toolkit.errors import InputError
from toolkit.execution.cluster import ARCH_LABEL, NodeKind
from toolkit.hardware import detect
from toolkit.results.records import TuneResult
from toolkit.tuning.fleet import images, node, nodes
from toolkit.tuning.timing import Timer

CPUS = {"old": "zen3", "new": "zen4"}


@pytest.fixture
def fleet(monkeypatch, tmp_path):
    """Two kinds of node. With scripted timings, int8 is the slower on the old one."""
    specs = []

    class Cluster:
        def __init__(self, namespace):
            self.close = lambda: None

        def kinds(self):
            return [NodeKind(name, {ARCH_LABEL: "amd64"}) for name in CPUS]

    def run_job(job):
        machine = detect(CPUS[job.kind.name])
        if "detect" in job.command:
            return machine.to_json()
        root, (model,) = tmp_path / job.kind.name, specs[-1].models
        for own, choice in zip(
            model.alternatives, specs[-1].choices_of(model).choices, strict=True
        ):
            own.bundle.copy_files(folder := root / specs[-1].bundle_folder(model, choice)[1:])
            write_info(folder, own.bundle.info)
        plan = TypeAdapter(node.NodePlan).validate_json(job.command[-1])
        moved = tuple(replace(own, folder=f"{root}{own.folder}") for own in plan.candidates)
        time_together = Timer._time_together

        def time_here(timer, settings, seconds):
            for own in time_together(timer, settings, seconds):
                is_slow = job.kind.name == "old" and own.setting.trial.variant == "int8"
                yield replace(own, speedup=type(own.speedup)(0.5, 0.4, 0.6)) if is_slow else own

        with monkeypatch.context() as inside:
            inside.chdir(os.path.join(moved[0].folder, node.INPUTS_FOLDER))  # noqa: PTH118
            inside.setattr(Timer, "_time_together", time_here)
            report = node.time_candidates(replace(plan, candidates=moved))
        return replace(report, machine=machine.to_json())

    monkeypatch.setattr(nodes, "Cluster", Cluster)
    monkeypatch.setattr(nodes, "run_jobs", lambda _, __, ___, jobs, *rest: list(map(run_job, jobs)))
    monkeypatch.setattr(images, "pushed", lambda spec, name: specs.append(spec) or name)
    return {"kube": True, "image": "own:1", "backend": "onnxruntime", "budget": AMPLE_BUDGET}


def test_each_node_gets_its_own_winner(fleet, topic_project, topic_bundle, tmp_path):
    options = {"goal": "throughput", "max_drop": 10, "output": tmp_path / "out", **fleet}
    with scripted_timings(), only_plain_int8():
        result = toolkit.tune(topic_bundle.path, topic_project.data, **options)
    old, new = result.nodes
    assert (old.chosen.variant, new.chosen.variant) == ("float", "int8")
    assert new.chosen.batch > 1
    assert new.chosen.confirmed.samples == len(result.split.confirm)
    assert new.path == tmp_path / "out/nodes/new"
    info = open_bundle(new.path).info
    # One of the nodes has no VNNI.
    assert (info.quantization.weight_bits, info.tuning.batch) == (7, new.chosen.batch)
    assert not any(node.INPUTS_FOLDER in name for name in open_bundle(old.path).info.files)
    read_back = TypeAdapter(TuneResult).validate_python(json.loads(json.dumps(result.to_json())))
    assert [own.machine.name for own in read_back.nodes] == ["zen3", "zen4"]

    (spec,) = image_specs(ImageOptions.from_arguments([old.path, new.path], {}))
    choices = spec.choices_of(spec.models[0])
    assert [choices.choose(detect(cpu)).choice.variant for cpu in CPUS.values()] == [
        "float",
        "int8",
    ]


def test_a_candidate_that_fails_on_unseen_samples_reaches_no_node(
    fleet, topic_project, topic_bundle, caplog
):
    caplog.set_level("INFO")

    def failing(scorer, trial, backend):
        trial.refusal = "It lost too much."

    # It is no faster here, so only the fleet's own confirmation can refuse it.
    with (
        scripted_timings(),
        only_plain_int8(),
        patch("toolkit.tuning.choice._is_faster", lambda *_: False),
        patch("toolkit.tuning.trials.Scorer.confirm", failing),
    ):
        result = toolkit.tune(topic_bundle.path, topic_project.data, max_drop=10, **fleet)
    assert {row.variant for row in result.candidates if row.speedup} == {"float", "int8"}
    assert "int8 plain on onnxruntime is not timed on the nodes" in caplog.text
    assert {row.variant for own in result.nodes for row in own.candidates} == {"float"}


@pytest.mark.slow
def test_photos_to_time_on_travel_in_the_image(fleet, tmp_path, monkeypatch):
    data = vision.write_coco(
        tmp_path / "val.json", vision.coco_document(vision.squares(tmp_path / "val"))
    )
    pushed = images.pushed

    def push_and_lose_the_photos(spec, name):
        if spec.models:
            shutil.rmtree(tmp_path / "val")
        return pushed(spec, name)

    monkeypatch.setattr(images, "pushed", push_and_lose_the_photos)
    monkeypatch.setattr(Timer, "explore", lambda *_: None)
    with brief_timings(), without_search():
        result = toolkit.tune(vision.cell_detector(tmp_path / "net.onnx"), data, **fleet)
    assert [own.chosen.throughput > 0 for own in result.nodes] == [True, True]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"kube": True}, "needs --image"),
        ({"image": "own:1"}, "Add --kube"),
        ({"kube": True, "image": "own:1", "target": "zen3"}, "--target"),
        ({"kube": True, "image": "own:1", "output": "a.zip"}, "Name a folder"),
        ({"kube": True, "image": "own:1", "cpus": 0.5}, "whole CPUs"),
        ({"kube": True, "image": "own:1", "memory": "lots"}, "--memory"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_read(options, phrase):
    with pytest.raises(InputError, match=phrase):
        toolkit.tune("absent.onnx", "absent.txt", **options)
