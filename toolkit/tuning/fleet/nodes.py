"""Running `tune`'s Jobs on each kind of node: first to describe its CPU, and then to time."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from toolkit import progress
from toolkit.backends import BACKENDS, Backend
from toolkit.deploy.contents import refusal
from toolkit.deploy.dockerfile import base_image_named
from toolkit.deploy.fleet import Fleet, Job, run_jobs
from toolkit.deploy.references import checked_reference
from toolkit.errors import InputError, SystemFault, ToolkitError
from toolkit.execution.cluster import ARCH_LABEL, Cluster, NodeKind
from toolkit.files import scratch_folder
from toolkit.hardware import Machine
from toolkit.hardware.readers.saved import read_saved
from toolkit.tuning.fleet import images, node
from toolkit.tuning.fleet.finalists import Finalist
from toolkit.tuning.fleet.node import NodePlan, NodeReport
from toolkit.tuning.run import TuningRun

_ARCHES = {"amd64": "x86_64", "arm64": "aarch64"}
# A Job times for at most this share of the budget, or else for these seconds.
_TIMING_SHARE, _MIN_TIMING_SECONDS = 0.5, 120.0
# Every node must pull these images anew, which takes longer than starting a known one.
_START_SECONDS = 600.0

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class FleetRequest:
    """The options of `tune --kube`. The fleet's image names the repository to push to."""

    fleet: Fleet
    base_image: str
    start_seconds: float


@dataclass(frozen=True)
class Node:
    """A kind of node, and what its Jobs have found so far. After an error it gets no more."""

    kind: NodeKind
    machine: Machine | None = None
    report: NodeReport | None = None
    error: str | None = None

    @property
    def arch(self) -> str:
        return self.kind.labels[ARCH_LABEL] or "amd64"


def fleet_request(
    options: Mapping[str, Any],
    base_image: str | None,
    timeout: float | None,
    target: object,
    output: str | Path | None,
) -> FleetRequest:
    """Check the options of `tune --kube`. `options` has those that a Fleet takes."""
    if options["image"] is None:
        raise InputError(
            "--kube needs --image.",
            "Give the name that the fleet's image is to have, in a registry that the cluster can "
            "pull from. The candidates are pushed beside it, under tags of their own.",
        )
    checked_reference(options["image"], "--image", is_tag=True)
    if target is not None:
        raise InputError("--target does not go with --kube.", "The nodes' CPUs are the targets.")
    if output is not None and Path(output).suffix.lower() == ".zip":
        raise InputError("With --kube, --output holds several Bundles.", "Name a folder.")
    if timeout is not None and not 0 < timeout < math.inf:
        raise InputError(f"--timeout cannot be {timeout}.", "Give it in seconds, above 0.")
    return FleetRequest(Fleet(**options), base_image_named(base_image), timeout or _START_SECONDS)


def describe_nodes(request: FleetRequest, backends: Sequence[Backend]) -> list[Node]:
    """Find each kind of node's CPU. This also shows, before the search, that Jobs can run."""
    for backend in backends:
        BACKENDS.check_works_in_image(backend.name)
    with closing(Cluster(request.fleet.namespace)) as cluster:
        nodes = [Node(kind) for kind in cluster.kinds()]

    def jobs_for(alike: Sequence[Node]) -> list[Job]:
        if (arch := alike[0].arch) not in _ARCHES:
            raise InputError(f"There are no images for {arch}.")
        spec = images.plain_image(_ARCHES[arch], request.base_image)
        image = images.pushed(spec, str(request.fleet.image))
        return [Job(own.kind, image, ["toolkit", "detect", "--json"]) for own in alike]

    def described(own: Node, document: dict[str, Any]) -> Node:
        error = refusal(backends[0], None, machine := read_saved(document))
        return replace(own, machine=machine, error=error.message if error else None)

    nodes = _run_jobs(request, "detect", nodes, jobs_for, dict, described)
    if all(own.error for own in nodes):
        raise SystemFault(f"Every Job failed. {nodes[0].kind.name}: {nodes[0].error}")
    for own in nodes:
        if own.error:
            progress.warn(f"{own.kind.name} is left out. {own.error}")
    return nodes


def time_on_nodes(
    request: FleetRequest, nodes: Sequence[Node], run: TuningRun, finalists: Sequence[Finalist]
) -> list[Node]:
    workload = run.workload()
    seconds = max(_TIMING_SHARE * run.budget, _MIN_TIMING_SECONDS)
    plan = NodePlan((), run.goal, seconds, workload.sample_seconds, bool(workload.calls))

    def jobs_for(alike: Sequence[Node]) -> list[Job]:
        cpus = [own.machine for own in alike if own.machine]
        spec, candidates = images.candidates_image(finalists, original, cpus, request.base_image)
        image = images.pushed(spec, str(request.fleet.image))
        plans = (replace(plan, candidates=candidates[cpu]) for cpu in cpus)
        texts = (TypeAdapter(NodePlan).dump_json(own).decode() for own in plans)
        return [
            Job(own.kind, image, ["python", "-m", node.__name__, text])
            for own, text in zip(alike, texts, strict=True)
        ]

    with scratch_folder() as folder:
        original = images.with_inputs(run, finalists, folder)
        return _run_jobs(
            request, "tune", nodes, jobs_for, NodeReport, lambda own, got: replace(own, report=got)
        )


def _run_jobs(
    request: FleetRequest,
    title: str,
    nodes: Sequence[Node],
    jobs_for: Callable[[Sequence[Node]], Iterable[Job]],
    result_type: type[_Result],
    updated: Callable[[Node, _Result], Node],
) -> list[Node]:
    """Run the Jobs that `jobs_for` gives for the nodes of each architecture, and update those."""
    usable = [own for own in nodes if not own.error]
    jobs, errors = list[Job](), list[ToolkitError]()
    outcomes: dict[str, _Result | str] = {}
    for arch in dict.fromkeys(own.arch for own in usable):
        alike = [own for own in usable if own.arch == arch]
        try:
            jobs += jobs_for(alike)
        except ToolkitError as error:
            errors.append(error)
            outcomes |= {own.kind.name: f"It has no image. {error.message}" for own in alike}
    if not jobs:
        raise errors[0]
    with closing(Cluster(request.fleet.namespace)) as cluster:
        results = run_jobs(cluster, request.fleet, title, jobs, result_type, request.start_seconds)
    outcomes |= {job.kind.name: result for job, result in zip(jobs, results, strict=True)}

    def after(own: Node) -> Node:
        outcome = own.error or outcomes[own.kind.name]
        return replace(own, error=outcome) if isinstance(outcome, str) else updated(own, outcome)

    return list(map(after, nodes))
