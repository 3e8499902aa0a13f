import json
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

import toolkit
from tests import tiny
from tests.tuning.timings import (
    AMPLE_BUDGET,
    only_plain_int8,
    run_in_this_process,
    scripted_timings,
)
from tests.waiting import wait_until
from toolkit.bundle import open_bundle
from toolkit.deploy.planning import ImageOptions, image_specs
from toolkit.errors import InputError, SystemFault
from toolkit.execution.cluster import Cluster
from toolkit.hardware import Machine
from toolkit.models.tuned import machine_kind

PATHS = {
    "Deployment": "/apis/apps/v1/namespaces/{}/deployments",
    "Service": "/api/v1/namespaces/{}/services",
    "HorizontalPodAutoscaler": "/apis/autoscaling/v2/namespaces/{}/horizontalpodautoscalers",
}
# The command, but waiting for one second rather than 15 for a pod that cannot be scheduled.
IMPATIENT = """
from toolkit.cli.main import main
from toolkit.execution import cluster
cluster._SCHEDULING_SECONDS = 1
main()
"""


def applied(cluster, text):
    """The API server checks every field, and the namespace the restricted standard."""
    documents = list(yaml.safe_load_all(text))
    for own in documents:
        cluster.api(
            "POST", PATHS[own["kind"]].format(cluster.namespace) + "?fieldValidation=Strict", own
        )
    return documents


def pods_of(cluster, count):
    def bound():
        return [
            p
            for p in cluster.api("GET", f"{cluster.core}/pods")["items"]
            if "nodeName" in p["spec"]
        ]

    wait_until(lambda: len(bound()) == count, 60)
    return bound()


def test_a_deployment_is_guaranteed_and_its_container_serves(cluster, image, colour_bundle):
    cluster.add_node("any")
    text = toolkit.kube(colour_bundle.path, image=image.image, max_replicas=3, cpus=1)
    assert [own["kind"] for own in applied(cluster, text)] == list(PATHS)
    (pod,) = pods_of(cluster, 1)
    assert pod["status"]["qosClass"] == "Guaranteed"
    container = cluster.start(pod["spec"])
    # With no user in the pod, the kubelet starts an image only if it has a user's number.
    assert container.image.attrs["Config"]["User"] == "10001:10001"
    try:
        check = container.attrs["Config"]["Healthcheck"]["Test"][1:]
        wait_until(lambda: container.exec_run(check).exit_code == 0, 60)
        command = "toolkit bench --url 127.0.0.1:8998 --duration 200ms --json"
        found = container.exec_run(command, stderr=False)
        assert json.loads(found.output)["rows"][0]["load"]["failures"] == 0
        container.stop()
        assert container.wait()["StatusCode"] == 0
        assert b"Serving colours" in container.logs()
    finally:
        container.remove(force=True)


def test_8_bit_weights_are_scheduled_only_where_they_are_right(cluster, colours):
    cluster.add_node("milan", **{"cpu-cpuid.AVX2": "true"})
    genoa = cluster.add_node("genoa", **{"cpu-cpuid.AVX512VNNI": "true"})
    options = {
        "variant": "int8",
        "target": "zen4",
        "calibration": colours.data,
        **colours.description,
    }
    applied(cluster, toolkit.kube(colours.model, image="localhost/own:1", replicas=3, **options))
    assert {pod["spec"]["nodeName"] for pod in pods_of(cluster, 3)} == {genoa}


def test_bench_runs_once_on_each_kind_and_says_why_not(cli, cluster, image):
    for kind, cpus in (("large", 8), ("large", 8), ("medium", 4), ("tiny", 0)):
        cluster.add_node(kind, cpus)
    options = "--kube", "--image", image.image, "--namespace", cluster.namespace, "--cpus", 1
    options += "--duration", "200ms", "--price", "large=3.6", "--json"
    found = cli("bench", *options, program=[sys.executable, "-c", IMPATIENT]).json
    large, medium, tiny = found["rows"]
    assert [row["node"] for row in found["rows"]] == ["large", "medium", "tiny"]
    assert (large["model"], large["error"], large["speedup"]["value"]) == ("colours", None, 1)
    share = 1 / found["machines"]["large"]["physical_cores"]
    assert large["cost_per_million"] == pytest.approx(1000 * share / large["throughput"])
    assert (medium["cost_per_million"], medium["throughput"] > 0) == (None, True)
    assert "cannot be scheduled" in tiny["error"]
    assert "Insufficient cpu" in tiny["error"]
    assert (len(cluster.pods), cluster.jobs()) == (2, [])


def test_eval_reads_its_data_from_the_volume(cli, cluster, image, colours):
    cluster.add_node("large")
    cluster.add_claim("sets")
    shutil.copytree(colours.data, cluster.data / "colours $(HOME)")
    options = (
        "eval",
        "--kube",
        "--image",
        image.image,
        "--namespace",
        cluster.namespace,
        "--cpus",
        1,
    )
    ran = cli(*options, "--data-volume", "sets:colours $(HOME)")
    assert (ran.code, "90.0" in ran.out) == (0, True), ran.out + ran.err
    cli(*options, "--data-volume", "sets:nothing").refused(
        3, "large: It failed", "/mnt/data/nothing"
    )
    assert cluster.jobs() == []


def test_jobs_with_sidecars_end_and_take_turns_on_a_volume_for_one_node(
    cluster, image, colours, monkeypatch
):
    def injecting(self, manifests, *arguments, **options):
        for job in manifests.values():
            pod = job["spec"]["template"]
            assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
            (own,) = pod["spec"]["containers"]
            sidecar = {"name": "a-proxy", "image": "a", "securityContext": own["securityContext"]}
            pod["spec"]["containers"].insert(0, sidecar)
        return run(self, manifests, *arguments, **options)

    run = Cluster.run
    monkeypatch.setattr(Cluster, "run", injecting)
    cluster.add_node("large")
    cluster.add_node("small")
    cluster.add_claim("sets", "ReadWriteOnce")
    shutil.copytree(colours.data, cluster.data / "colours")
    options = {"kube": True, "image": image.image, "namespace": cluster.namespace, "cpus": 1}
    rows = toolkit.evaluate(None, data_volume="sets:colours", **options).rows
    assert [(row.node, row.value) for row in rows] == [("large", 90), ("small", 90)]
    assert (cluster.most_jobs, cluster.jobs()) == (1, [])
    with pytest.raises(InputError, match='"other" not found'):
        toolkit.evaluate(None, data_volume="other:colours", **options)


def test_tune_gives_each_kind_of_node_a_bundle_that_the_image_chooses_there(
    cluster, service, engine, colours, tmp_path, monkeypatch
):
    monkeypatch.setattr("toolkit.execution.cluster._SCHEDULING_SECONDS", 1)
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


def test_an_image_that_cannot_be_pulled_is_a_row(cluster):
    cluster.add_node("large")
    (row,) = toolkit.bench(kube=True, image="localhost/nothing:1", namespace=cluster.namespace).rows
    assert (row.node, "cannot be pulled: ErrImagePull" in row.error) == ("large", True)


def test_ctrl_c_removes_the_jobs(cluster):
    cluster.add_node("large")
    cluster.is_stalled = True
    command = [sys.executable, "-m", "toolkit", "bench", "--kube", "--image=localhost/own:1"]
    with subprocess.Popen([*command, f"--namespace={cluster.namespace}"]) as process:
        wait_until(lambda: cluster.pods, 60)
        process.send_signal(signal.SIGINT)
    assert (process.returncode, cluster.jobs()) == (130, [])


def write_kubeconfig(path, port):
    config = {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
    }
    path.write_text(json.dumps(config))


class Forbidding(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403)
        self.end_headers()
        self.wfile.write(b'{"message": "nodes is forbidden"}')

    def log_message(self, *_):
        pass


def test_a_refusal_is_given_in_the_clusters_words(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    with HTTPServer(("127.0.0.1", 0), Forbidding) as server:
        write_kubeconfig(tmp_path / "config", server.server_port)
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(SystemFault, match="would not list the nodes: nodes is forbidden"):
            toolkit.bench(kube=True, image="own:1")


def test_a_missing_or_silent_cluster_is_explained(cli, tmp_path, closed_port):
    options, env = ("bench", "--kube", "--image", "own:1"), {"KUBECONFIG": str(tmp_path / "config")}
    cli(*options, env=env).refused(3, "kubeconfig")
    write_kubeconfig(tmp_path / "config", closed_port)
    cli(*options, env=env).refused(3, "does not answer")
    cli("eval", *options[1:], env=env).refused(2, "--data-volume")
    cli("bench", "resnet50", "--price", "a=1").refused(2, "--kube")


def test_a_models_name_stays_text(colours, tmp_path):
    name = '9 "evil": {x}\n- y'
    shutil.copy(colours.model, model := tmp_path / f"{name}.onnx")
    documents = list(yaml.safe_load_all(toolkit.kube(model, image="own:1")))
    assert [own["metadata"]["name"] for own in documents] == ["model-9-evil-x-y"] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"name": "A b"},
        {"name": "9lives"},
        {"namespace": "a\nkind: x"},
        {"namespace": ""},
        {"replicas": 0},
        {"cpus": 1.5},
    ],
)
def test_bad_options_are_refused_before_the_model_is_read(options):
    with pytest.raises(InputError, match=f"--{next(iter(options))} "):
        toolkit.kube("absent.onnx", image="own:1", **options)
