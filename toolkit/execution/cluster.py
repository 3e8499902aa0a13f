"""A Kubernetes cluster, through the user's kubeconfig: its kinds of node, and Jobs on them."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.errors import InputError, SystemFault, ToolkitError, first_words
from toolkit.execution.container import undisturbed

ARCH_LABEL, TYPE_LABEL = "kubernetes.io/arch", "node.kubernetes.io/instance-type"
FEATURES = "feature.node.kubernetes.io/"
MAX_LOG_BYTES = 64 << 20

_CPU_LABELS = tuple(f"{FEATURES}cpu-model.{own}" for own in ("vendor_id", "family", "id"))
_HOPELESS = ("ErrImage", "ImagePullBackOff", "InvalidImageName", "CreateContainer", "RunContainer")
# So long for room to be made on a node, before the scheduler's refusal counts.
_SCHEDULING_SECONDS = 15
_POLL_SECONDS, _CALL_SECONDS, _RETRIES = 0.5, 30, 5


@dataclass(frozen=True)
class NodeKind:
    name: str
    # None for a label that its nodes do not have.
    labels: Mapping[str, str | None]


@dataclass(frozen=True)
class Ending:
    log: str = ""
    # Why the Job did not succeed.
    fault: str | None = None


@dataclass
class _Watch:
    began: float = field(default_factory=time.monotonic)
    refused_at: float | None = None


class Cluster:
    def __init__(self, namespace: str | None) -> None:
        from kubernetes import client, config

        settings = client.Configuration()
        try:
            config.load_kube_config(client_configuration=settings, config_file=_config_files())
            own = config.list_kube_config_contexts(_config_files())[1]["context"].get("namespace")
        except Exception as error:
            own = _inside_a_pod(settings, error)
        settings.retries = 1
        self.namespace, self._host = namespace or own or "default", settings.host
        self._client = client.ApiClient(settings)
        self._core, self._batch = client.CoreV1Api(self._client), client.BatchV1Api(self._client)

    def close(self) -> None:
        self._client.close()
        self._client.rest_client.pool_manager.clear()

    def kinds(self) -> list[NodeKind]:
        """By instance type and CPU. Nodes that take no ordinary pods by design do not count."""
        keys, found = (TYPE_LABEL, *_CPU_LABELS, ARCH_LABEL), set()
        for node in self._items("list the nodes", self._core.list_node):
            spec, labels = node.get("spec", {}), node["metadata"].get("labels", {})
            is_reserved = any("node-role" in own["key"] for own in spec.get("taints", ()))
            if not spec.get("unschedulable") and not is_reserved:
                found.add(tuple(map(labels.get, keys)))
        if not found:
            raise SystemFault(f"{self._host} has no node that takes pods.", "Check the context.")
        types = [own[0] for own in found]

        def name(values: tuple[str | None, ...]) -> str:
            is_enough = values[0] and types.count(values[0]) == 1
            return "-".join(filter(None, values[:1] if is_enough else values)) or "unlabelled"

        kinds = (NodeKind(name(own), dict(zip(keys, own, strict=True))) for own in found)
        return sorted(kinds, key=lambda kind: kind.name)

    def run(self, jobs: Mapping[str, Any], start_seconds: float) -> dict[str, Ending]:
        """By the Jobs' names. They are removed afterwards, however this ends."""
        endings: dict[str, Ending] = {}
        created: dict[str, _Watch] = {}
        try:
            for name, manifest in jobs.items():
                created[name] = _Watch()
                self._call(
                    "create a Job", self._batch.create_namespaced_job, self.namespace, manifest
                )
            with progress.step(f"Waiting for Jobs in {self.namespace}", len(jobs)) as advance:
                faults = 0
                while waiting := [name for name in jobs if name not in endings]:
                    time.sleep(_POLL_SECONDS)
                    try:
                        for name in waiting:
                            if ending := self._ending(name, created[name], start_seconds):
                                endings[name] = ending
                                advance()
                        faults = 0
                    except SystemFault:
                        if (faults := faults + 1) > _RETRIES:
                            raise
        finally:
            with undisturbed():
                self._remove(list(created))
        return endings

    def _remove(self, names: list[str]) -> None:
        for name in names:
            try:
                self._call(
                    "remove a Job",
                    self._batch.delete_namespaced_job,
                    name,
                    self.namespace,
                    propagation_policy="Background",
                )
            except ToolkitError as error:
                if "not found" not in error.message:
                    progress.warn(f"The Job {name} is left. {error.message}")

    def _ending(self, name: str, watch: _Watch, start_seconds: float) -> Ending | None:
        pods = self._items(
            "list pods",
            self._core.list_namespaced_pod,
            self.namespace,
            label_selector=f"job-name={name}",
        )
        status = pods[0].get("status", {}) if pods else {}
        state = (status.get("containerStatuses") or [{}])[0].get("state", {})
        if status.get("phase") in ("Succeeded", "Failed") or "terminated" in state:
            return self._finished(pods[0]["metadata"]["name"], status, state.get("terminated", {}))
        if (waiting := state.get("waiting", {})).get("reason", "").startswith(_HOPELESS):
            what = (
                "The image cannot be pulled" if "Image" in waiting["reason"] else "It cannot start"
            )
            return Ending(fault=f"{what}: {_said(waiting)}")
        job = json.loads(
            self._call("read a Job", self._batch.read_namespaced_job, name, self.namespace)
        )
        if failed := _condition(job.get("status", {}), "Failed", "True"):
            return Ending(fault=f"The Job failed: {_said(failed)}")
        now = time.monotonic()
        if refusal := _condition(status, "PodScheduled", "False"):
            watch.refused_at = watch.refused_at or now
            if now - watch.refused_at >= min(_SCHEDULING_SECONDS, start_seconds):
                return Ending(fault=f"It cannot be scheduled: {_said(refusal)}")
        elif status.get("phase") != "Running" and now - watch.began > start_seconds:
            last = self._last_event(pods[0]["metadata"]["name"] if pods else name)
            return Ending(
                fault=f"It did not start in {start_seconds:g} s (--timeout). {last}".strip()
            )
        return None

    def _finished(self, pod: str, status: Mapping[str, Any], end: Mapping[str, Any]) -> Ending:
        is_done = status.get("phase") == "Succeeded" or end.get("exitCode") == 0
        try:
            read = self._core.read_namespaced_pod_log
            log = self._call(
                "read the pod's log", read, pod, self.namespace, limit_bytes=MAX_LOG_BYTES
            ).decode(errors="replace")
        except ToolkitError as error:
            if is_done:
                return Ending(fault=error.message)
            log = ""
        if is_done:
            return Ending(log)
        if end.get("reason") == "OOMKilled":
            return Ending(log, "It ran out of memory. Raise --memory.")
        _, has_error, words = log.rpartition("Error: ")
        cause = words if has_error else f"{_said(end or status)} {log[-200:]}"
        return Ending(log, f"It failed: {' '.join(cause.split())[:500]}")

    def _last_event(self, name: str) -> str:
        with suppress(ToolkitError, IndexError):
            chosen = {"field_selector": f"involvedObject.name={name}"}
            return _said(
                self._items(
                    "list events", self._core.list_namespaced_event, self.namespace, **chosen
                )[-1]
            )
        return ""

    def _items(self, *call: Any, **options: Any) -> list[Any]:
        return list(json.loads(self._call(*call, **options))["items"])

    def _call(self, action: str, function: Any, *arguments: Any, **options: Any) -> bytes:
        """The raw answer, as the client's own classes refuse objects that lack a field."""
        raw = getattr(function.__self__, f"{function.__name__}_without_preload_content", None)
        options |= {} if raw else {"_preload_content": False}
        with self._errors(action):
            response = (raw or function)(*arguments, _request_timeout=_CALL_SECONDS, **options)
            if response.status >= 400:
                raise _refusal(action, response.status, response.data)
            return bytes(response.data)

    @contextmanager
    def _errors(self, action: str) -> Iterator[None]:
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        try:
            yield
        except ApiException as error:
            raise _refusal(action, error.status, error.body or error.reason) from error
        except HTTPError as error:
            cause = first_words(getattr(error, "reason", error))
            raise SystemFault(
                f"The cluster at {self._host} does not answer: {cause}",
                "Check the kubeconfig's context, as with `kubectl get nodes`.",
            ) from error


def _config_files() -> str:
    return os.environ.get("KUBECONFIG") or "~/.kube/config"


def _inside_a_pod(settings: Any, cause: Exception) -> str:
    """Take the pod's own credentials, and return its namespace."""
    from kubernetes import config
    from kubernetes.config.incluster_config import SERVICE_TOKEN_FILENAME

    # A kubeconfig that was named must not give way to another cluster.
    with suppress(config.ConfigException, OSError):
        if "KUBECONFIG" not in os.environ:
            config.load_incluster_config(settings)
            return Path(SERVICE_TOKEN_FILENAME).with_name("namespace").read_text().strip()
    raise SystemFault(
        f"The kubeconfig {_config_files()} cannot be used: {first_words(cause).rstrip('.')}.",
        "Set KUBECONFIG, or log in to the cluster as you do for kubectl.",
    ) from cause


def _refusal(action: str, status: int, body: Any) -> ToolkitError:
    with suppress(ValueError, LookupError, TypeError):
        body = json.loads(body)["message"]
    kind = InputError if status in (404, 422) else SystemFault
    return kind(
        f"The cluster would not {action}: {str(body)[:400].rstrip('.')}.",
        "Check --namespace, and that you may list nodes, manage Jobs, and read pods and logs.",
    )


def _condition(status: Mapping[str, Any], kind: str, value: str) -> Any:
    conditions = status.get("conditions") or ()
    return next((own for own in conditions if (own["type"], own["status"]) == (kind, value)), None)


def _said(state: Mapping[str, Any]) -> str:
    words = filter(None, (state.get("reason"), state.get("message")))
    return " ".join(": ".join(words).split())[:500]
