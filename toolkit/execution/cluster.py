"""Listing a Kubernetes cluster's kinds of node, and running Jobs on them."""

import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.errors import InputError, SystemFault, ToolkitError, first_words
from toolkit.execution.interrupts import deferring_interrupts

ARCH_LABEL, TYPE_LABEL = "kubernetes.io/arch", "node.kubernetes.io/instance-type"
# The prefix of Node Feature Discovery's labels.
FEATURES = "feature.node.kubernetes.io/"
MAX_LOG_BYTES = 64 << 20
# The name of toolkit's container in a pod. A cluster may add others.
_CONTAINER = "toolkit"
# The access modes of a volume that several nodes can mount at once.
_SHARED_MODES = {"ReadOnlyMany", "ReadWriteMany"}

_CPU_LABELS = tuple(f"{FEATURES}cpu-model.{key}" for key in ("vendor_id", "family", "id"))
_KIND_LABELS = (TYPE_LABEL, *_CPU_LABELS, ARCH_LABEL)
# A container that waits for one of these reasons will never start.
_FATAL = ("ErrImage", "ImagePullBackOff", "InvalidImageName", "CreateContainer", "RunContainer")
# How long a pod may stay unschedulable, in case room is being made for it.
_SCHEDULING_SECONDS = 15
_POLL_SECONDS, _REQUEST_SECONDS, _RETRIES = 0.5, 30, 5


@dataclass(frozen=True)
class NodeKind:
    name: str
    # The value is None for a label that its nodes do not have.
    labels: Mapping[str, str | None]


@dataclass(frozen=True)
class JobOutcome:
    """How a Job ended: its pod's log, and the cause if it did not succeed."""

    log: str = ""
    fault: str | None = None


@dataclass
class _Job:
    name: str
    start_seconds: float
    created_at: float = field(default_factory=time.monotonic)
    unschedulable_since: float | None = None


class Cluster:
    """A connection to the cluster of the user's kubeconfig, or to the one that this pod is in."""

    def __init__(self, namespace: str | None) -> None:
        from kubernetes import client

        settings = client.Configuration()
        default_namespace = _load_credentials(settings)
        settings.retries = 1
        self.namespace, self._host = namespace or default_namespace or "default", settings.host
        self._client = client.ApiClient(settings)
        self._core, self._batch = client.CoreV1Api(self._client), client.BatchV1Api(self._client)

    def close(self) -> None:
        self._client.close()
        self._client.rest_client.pool_manager.clear()

    def kinds(self) -> list[NodeKind]:
        """Group the nodes that take ordinary pods by instance type, CPU and architecture."""
        found = set()
        for node in self._list("list the nodes", self._core.list_node):
            spec, labels = node.get("spec", {}), node["metadata"].get("labels", {})
            is_reserved = any("node-role" in taint["key"] for taint in spec.get("taints", ()))
            if not spec.get("unschedulable") and not is_reserved:
                found.add(tuple(map(labels.get, _KIND_LABELS)))
        if not found:
            raise SystemFault(f"{self._host} has no node that takes pods.", "Check the context.")
        types, kinds = [values[0] for values in found], []
        for values in found:
            type_is_unique = values[0] and types.count(values[0]) == 1
            name = "-".join(filter(None, values[:1] if type_is_unique else values)) or "unlabelled"
            kinds.append(NodeKind(name, dict(zip(_KIND_LABELS, values, strict=True))))
        return sorted(kinds, key=lambda kind: kind.name)

    def is_shared(self, claim: str) -> bool:
        """Return whether a PersistentVolumeClaim is known to serve several nodes at once."""
        read = partial(self._core.read_namespaced_persistent_volume_claim, claim, self.namespace)
        try:
            found = json.loads(self._request("read the volume's claim", read))
        except InputError as error:
            raise InputError(error.message, "Check --data-volume and --namespace.") from error
        except SystemFault:
            # Reading claims is a right that the user may lack.
            return False
        return not _SHARED_MODES.isdisjoint(found["spec"].get("accessModes", ()))

    def run(
        self, manifests: Mapping[str, Any], start_seconds: float, *, in_turn: bool = False
    ) -> dict[str, JobOutcome]:
        """Run a Job for each name and manifest, at once or `in_turn`, and always remove it."""
        waiting, running = list(manifests), list[_Job]()
        outcomes: dict[str, JobOutcome] = {}
        create = partial(self._batch.create_namespaced_job, self.namespace)
        try:
            with progress.step(f"Waiting for Jobs in {self.namespace}", len(waiting)) as advance:
                while waiting or running:
                    while waiting and not (in_turn and running):
                        running.append(job := _Job(waiting.pop(0), start_seconds))
                        self._request("create a Job", partial(create, manifests[job.name]))
                    job, outcome = self._next_to_end(running)
                    # A sidecar would keep its pod running, and the pod would keep its volume.
                    self._remove(job.name)
                    running.remove(job)
                    outcomes[job.name] = outcome
                    advance()
            return outcomes
        finally:
            with deferring_interrupts():
                for job in running:
                    self._remove(job.name)

    def _next_to_end(self, jobs: list[_Job]) -> tuple[_Job, JobOutcome]:
        failed_polls = 0
        while True:
            try:
                for job in jobs:
                    if outcome := self._poll(job):
                        return job, outcome
                failed_polls = 0
            except SystemFault:
                failed_polls += 1
                if failed_polls > _RETRIES:
                    raise
            time.sleep(_POLL_SECONDS)

    def _remove(self, name: str) -> None:
        delete = partial(self._batch.delete_namespaced_job, propagation_policy="Background")
        try:
            self._request("remove a Job", partial(delete, name, self.namespace))
        except ToolkitError as error:
            if "not found" not in error.message:
                progress.warn(f"The Job {name} was not removed. {error.message}")

    def _poll(self, job: _Job) -> JobOutcome | None:
        """Return how the Job ended, or None if it is running or may yet run."""
        list_pods = partial(self._core.list_namespaced_pod, label_selector=f"job-name={job.name}")
        pods = self._list("list pods", partial(list_pods, self.namespace))
        status = pods[0].get("status", {}) if pods else {}
        containers = {own["name"]: own for own in status.get("containerStatuses") or ()}
        state = containers.get(_CONTAINER, {}).get("state", {})
        if status.get("phase") in ("Succeeded", "Failed") or "terminated" in state:
            return self._read_log(pods[0]["metadata"]["name"], status, state.get("terminated", {}))
        reason = state.get("waiting", {}).get("reason", "")
        if reason.startswith(_FATAL):
            problem = "The image cannot be pulled" if "Image" in reason else "It cannot start"
            return JobOutcome(fault=f"{problem}: {_describe(state['waiting'])}")
        read_job = partial(self._batch.read_namespaced_job, job.name, self.namespace)
        job_status = json.loads(self._request("read a Job", read_job)).get("status", {})
        if failure := _condition(job_status, "Failed", "True"):
            return JobOutcome(fault=f"The Job failed: {_describe(failure)}")
        now = time.monotonic()
        if refusal := _condition(status, "PodScheduled", "False"):
            job.unschedulable_since = job.unschedulable_since or now
            if now - job.unschedulable_since >= min(_SCHEDULING_SECONDS, job.start_seconds):
                return JobOutcome(fault=f"It cannot be scheduled: {_describe(refusal)}")
        elif "running" not in state and now - job.created_at > job.start_seconds:
            event = self._last_event(pods[0]["metadata"]["name"] if pods else job.name)
            fault = f"It did not start in {job.start_seconds:g} s (--timeout). {event}"
            return JobOutcome(fault=fault.strip())
        return None

    def _read_log(self, pod: str, status: Mapping[str, Any], end: Mapping[str, Any]) -> JobOutcome:
        """Read a finished pod's log. `end` is its container's terminated state, if it has one."""
        succeeded = status.get("phase") == "Succeeded" or end.get("exitCode") == 0
        read = partial(
            self._core.read_namespaced_pod_log, container=_CONTAINER, limit_bytes=MAX_LOG_BYTES
        )
        try:
            data = self._request("read the pod's log", partial(read, pod, self.namespace))
        except ToolkitError as error:
            if succeeded:
                return JobOutcome(fault=error.message)
            data = b""
        log = data.decode(errors="replace")
        if succeeded:
            return JobOutcome(log)
        if end.get("reason") == "OOMKilled":
            return JobOutcome(log, "It ran out of memory. Raise --memory.")
        _, has_error, message = log.rpartition("Error: ")
        cause = message if has_error else f"{_describe(end or status)} {log[-200:]}"
        return JobOutcome(log, f"It failed: {' '.join(cause.split())[:500]}")

    def _last_event(self, name: str) -> str:
        selector = f"involvedObject.name={name}"
        events = partial(self._core.list_namespaced_event, self.namespace, field_selector=selector)
        with suppress(ToolkitError, IndexError):
            return _describe(self._list("list events", events)[-1])
        return ""

    def _list(self, action: str, method: Callable[..., Any]) -> list[Any]:
        return list(json.loads(self._request(action, method))["items"])

    def _request(self, action: str, method: Callable[..., Any]) -> bytes:
        """Call an API method for its raw body: the client's classes refuse incomplete objects."""
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        try:
            return bytes(method(_preload_content=False, _request_timeout=_REQUEST_SECONDS).data)
        except ApiException as error:
            cause = error.body or error.reason
            with suppress(ValueError, LookupError, TypeError):
                cause = json.loads(cause)["message"]
            raise (InputError if error.status in (404, 422) else SystemFault)(
                f"The cluster would not {action}: {str(cause)[:400].rstrip('.')}.",
                "Check --namespace, and that you may list nodes, manage Jobs, and read pods and "
                "logs.",
            ) from error
        except HTTPError as error:
            cause = first_words(getattr(error, "reason", error))
            raise SystemFault(
                f"The cluster at {self._host} does not answer: {cause}",
                "Check the kubeconfig's context, as with `kubectl get nodes`.",
            ) from error


def _load_credentials(settings: Any) -> Any:
    """Fill `settings` from the kubeconfig, or else from this pod. Return its namespace, if any."""
    from kubernetes import config
    from kubernetes.config.incluster_config import SERVICE_TOKEN_FILENAME

    # The client reads KUBECONFIG only once, as it is imported.
    files = os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        config.load_kube_config(files, client_configuration=settings)
        return config.list_kube_config_contexts(files)[1]["context"].get("namespace")
    except Exception as error:
        # A kubeconfig that the user named must not give way to another cluster.
        if "KUBECONFIG" not in os.environ:
            with suppress(config.ConfigException, OSError):
                config.load_incluster_config(settings)
                return Path(SERVICE_TOKEN_FILENAME).with_name("namespace").read_text().strip()
        raise SystemFault(
            f"The kubeconfig {files} cannot be used: {first_words(error).rstrip('.')}.",
            "Set KUBECONFIG, or log in to the cluster as you do for kubectl.",
        ) from error


def _condition(status: Mapping[str, Any], kind: str, value: str) -> Any:
    conditions = status.get("conditions") or ()
    return next((c for c in conditions if c["type"] == kind and c["status"] == value), None)


def _describe(state: Mapping[str, Any]) -> str:
    """Join the reason and the message of a state, a condition or an event, on one line."""
    parts = filter(None, (state.get("reason"), state.get("message")))
    return " ".join(": ".join(parts).split())[:500]
