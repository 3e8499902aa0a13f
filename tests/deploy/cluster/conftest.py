"""A real control plane, and a stand-in for its kubelets that runs each pod under Docker."""

import json
import os
import secrets
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme
import urllib3
import yaml

from tests.waiting import wait_until

FEATURES = "feature.node.kubernetes.io/"
# OpenShift runs a pod as a user from its namespace's range, in the root group.
ASSIGNED_USER = "1000680000:0"


class Api:
    """Plain HTTP, so that the tests do not lean on the client that toolkit uses."""

    def __init__(self, kubeconfig):
        with open(kubeconfig) as stream:  # noqa: PTH123
            config = yaml.safe_load(stream)
        self._cluster, token = config["clusters"][0]["cluster"], config["users"][0]["user"]["token"]
        self._headers = {"Authorization": f"Bearer {token}"}
        self.pool = urllib3.PoolManager(ca_certs=self._cluster["certificate-authority"], maxsize=4)

    def __call__(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = self._headers | {"Content-Type": kind}
        response = self.pool.request(
            method, self._cluster["server"] + path, body=body and json.dumps(body), headers=headers
        )
        assert response.status < 300 and "Warning" not in response.headers, (
            response.data,
            response.headers,
        )
        return response.json()


class Logs(BaseHTTPRequestHandler):
    def do_GET(self):
        pod, container = self.path.partition("?")[0].split("/")[3:]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.logs[pod] if container == "toolkit" else b"a sidecar's log")

    def log_message(self, *_):
        pass


class Cluster:
    def __init__(self, api, docker, logs, data):
        self.api, self._docker, self._logs, self.data = api, docker, logs, data
        self.namespace = f"test-{secrets.token_hex(3)}"
        self.core = f"/api/v1/namespaces/{self.namespace}"
        self.nodes, self.pods, self.is_over = [], {}, threading.Event()
        self.is_stalled = False
        # The most Jobs that there were while a pod ran.
        self.most_jobs = 0
        labels = {
            "pod-security.kubernetes.io/enforce": "restricted",
            "pod-security.kubernetes.io/warn": "restricted",
        }
        api("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace, "labels": labels}})

    def add_node(self, kind, cpus=8, **labels):
        name = f"{self.namespace}-{len(self.nodes)}"
        labels = {FEATURES + key: value for key, value in labels.items()}
        labels |= {"node.kubernetes.io/instance-type": kind, "kubernetes.io/arch": "amd64"}
        room = {"cpu": str(cpus), "memory": "16Gi", "pods": "10"}
        status = {
            "capacity": room,
            "allocatable": room,
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        }
        status["daemonEndpoints"] = {"kubeletEndpoint": {"Port": self._logs.server_port}}
        self.api(
            "POST",
            "/api/v1/nodes",
            {"metadata": {"name": name, "labels": labels}, "status": status},
        )
        self.nodes.append(name)
        return name

    def add_claim(self, name, mode="ReadOnlyMany"):
        shared = {"accessModes": [mode], "storageClassName": ""}
        volume = {**shared, "capacity": {"storage": "1Gi"}, "hostPath": {"path": str(self.data)}}
        self.api(
            "POST",
            "/api/v1/persistentvolumes",
            {"metadata": {"name": self.namespace}, "spec": volume},
        )
        # A binder that saw the claim before the volume would look again only after 15 seconds.
        self._wait_for_phase(f"/api/v1/persistentvolumes/{self.namespace}", "Available")
        claim = {
            **shared,
            "volumeName": self.namespace,
            "resources": {"requests": {"storage": "1Gi"}},
        }
        self.api(
            "POST",
            f"{self.core}/persistentvolumeclaims",
            {"metadata": {"name": name}, "spec": claim},
        )
        self._wait_for_phase(f"{self.core}/persistentvolumeclaims/{name}", "Bound")

    def _wait_for_phase(self, path, phase):
        wait_until(lambda: self.api("GET", path)["status"].get("phase") == phase, 90)

    def jobs(self):
        return self.api("GET", f"/apis/batch/v1/namespaces/{self.namespace}/jobs")["items"]

    def start(self, spec):
        """The pod's container, with its own arguments, limits and mounts."""
        own, volumes = spec["containers"][-1], {v["name"]: v for v in spec["volumes"]}
        contexts = {**spec["securityContext"], **own["securityContext"]}
        assert not {"runAsUser", "runAsGroup", "fsGroup"} & contexts.keys(), "OpenShift refuses it"
        mounts = {m["mountPath"]: volumes[m["name"]] for m in own["volumeMounts"]}
        limits, rights = own["resources"]["limits"], own["securityContext"]
        return self._docker.containers.run(
            own["image"],
            [word.replace("$$", "$") for word in own["args"]],
            environment={v["name"]: v["value"] for v in own.get("env", ())},
            user=ASSIGNED_USER,
            read_only=rights["readOnlyRootFilesystem"],
            cap_drop=rights["capabilities"]["drop"],
            cpu_period=100_000,
            cpu_quota=100_000 * int(limits["cpu"]),
            mem_limit=limits["memory"].lower().removesuffix("i"),
            tmpfs={path: "exec,mode=1777" for path, v in mounts.items() if "emptyDir" in v},
            volumes=[f"{self.data}:{path}:ro" for path, v in mounts.items() if "emptyDir" not in v],
            network_mode="none",
            detach=True,
        )

    def be_the_kubelet(self):
        while not self.is_over.wait(0.2):
            for pod in self.api("GET", f"{self.core}/pods")["items"]:
                name = pod["metadata"]["name"]
                if (
                    "nodeName" in pod["spec"]
                    and name not in self.pods
                    and "job-name" in pod["metadata"]["labels"]
                ):
                    self.pods[name] = pod
                    if not self.is_stalled:
                        self._run(name, pod["spec"])

    def _run(self, name, spec):
        def report(phase, state):
            usual = {"image": "", "imageID": "", "ready": False, "restartCount": 0}
            sidecars = [own["name"] for own in spec["containers"][:-1]]
            statuses = [{"name": own, "state": {"running": {}}, **usual} for own in sidecars]
            statuses.append({"name": "toolkit", "state": state, **usual})
            phase = "Running" if sidecars else phase
            with suppress(AssertionError):
                self.api(
                    "PATCH",
                    f"{self.core}/pods/{name}/status",
                    {"status": {"phase": phase, "containerStatuses": statuses}},
                )

        if not self._docker.images.list(spec["containers"][-1]["image"]):
            report("Pending", {"waiting": {"reason": "ErrImagePull", "message": "no such image"}})
            return
        container = self.start(spec)
        try:
            report("Running", {"running": {}})
            code, self._logs.logs[name] = container.wait()["StatusCode"], container.logs()
            self.most_jobs = max(self.most_jobs, len(self.jobs()))
        finally:
            container.remove(force=True)
        report("Failed" if code else "Succeeded", {"terminated": {"exitCode": code}})


@pytest.fixture
def cluster(service, engine, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", service("TOOLKIT_TEST_KUBECONFIG"))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    (tmp_path / "volume").mkdir(0o755)
    with ThreadingHTTPServer(("127.0.0.1", 0), Logs) as logs, ThreadPoolExecutor() as pool:
        logs.socket, logs.logs = context.wrap_socket(logs.socket, server_side=True), {}
        own = Cluster(Api(os.environ["KUBECONFIG"]), engine.client, logs, tmp_path / "volume")
        pool.submit(logs.serve_forever)
        kubelet = pool.submit(own.be_the_kubelet)
        try:
            yield own
        finally:
            own.is_over.set()
            logs.shutdown()
            for node in own.nodes:
                own.api("DELETE", f"/api/v1/nodes/{node}")
        kubelet.result()
        own.api.pool.clear()
