"""Running one toolkit command as a Job on each kind of node in a cluster, for `--kube`."""

import json
import math
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, fields, replace
from pathlib import PurePosixPath
from typing import Any, TypeVar

from pydantic import TypeAdapter

from toolkit import progress
from toolkit.data import Columns
from toolkit.deploy.dockerfile import ROOT
from toolkit.deploy.references import checked_reference
from toolkit.errors import InputError, flag_for, suggest
from toolkit.execution.cluster import TYPE_LABEL, Cluster, JobOutcome, NodeKind
from toolkit.execution.job_logs import PACKED_VARIABLE, unpack
from toolkit.execution.limits import parse_size
from toolkit.hardware import Machine
from toolkit.rendering import render

DATA_MOUNT = PurePosixPath("/mnt/data")
MAX_JOB_SECONDS = 6 * 3600

_JOB_CPUS, _JOB_MEMORY, _MIN_MEMORY = 2, "4g", 16 << 20
_CLUSTER_ONLY = ("namespace", "data_volume", "price")

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Fleet:
    """The options of `--kube`."""

    image: str | None = None
    namespace: str | None = None
    cpus: float | None = None
    memory: str | int | None = None
    data_volume: str | None = None
    trust_code: bool = False
    # Dollars an hour for a whole node, by its type.
    price: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> "Fleet | None":
        """Remove these options from a function's keyword arguments. Without `kube`, return None."""
        is_wanted = options.pop("kube", False)
        names = [own.name for own in fields(cls)] if is_wanted else _CLUSTER_ONLY
        taken = {name: options.pop(name, None) for name in names}
        given = {name: value for name, value in taken.items() if value not in (None, {})}
        if given and not is_wanted:
            raise InputError(f"{flag_for(next(iter(given)))} is for a cluster.", "Add --kube.")
        return cls(**given) if is_wanted else None

    def __post_init__(self) -> None:
        if self.image is None:
            raise InputError("--kube needs --image.", "Make one with `toolkit build MODEL --push`.")
        checked_reference(self.image, "--image")
        if self.cpus is not None and not (1 <= self.cpus <= 4096 and self.cpus % 1 == 0):
            raise InputError(f"--cpus cannot be {self.cpus:g} on a cluster.", "Give whole CPUs.")
        parse_size(self.memory or _JOB_MEMORY, "--memory", _MIN_MEMORY)
        if self.data_volume:
            self.on_volume()
        for kind, dollars in self.price.items():
            if not 0 <= dollars < math.inf:
                raise InputError(
                    f"The price of {kind} cannot be {dollars}.", "Give dollars an hour."
                )

    def on_volume(self, path: object = "", *, from_root: bool = False) -> str:
        """Return where a Job finds `path`, which counts from the PATH of --data-volume."""
        claim, colon, folder = (self.data_volume or "").partition(":")
        inner = PurePosixPath("" if from_root else folder.lstrip("/"), str(path or "").lstrip("/"))
        if not (colon and re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", claim)) or ".." in inner.parts:
            raise InputError(
                "On a cluster, data comes from --data-volume PVC:PATH.",
                "Give a PersistentVolumeClaim's name, and the data's path inside it.",
            )
        return str(DATA_MOUNT / inner)

    @property
    def memory_mib(self) -> int:
        return parse_size(self.memory or _JOB_MEMORY, "--memory", _MIN_MEMORY) >> 20

    def price_of(self, kind: NodeKind) -> float | None:
        return self.price.get(kind.name, self.price.get(kind.labels[TYPE_LABEL] or ""))


@dataclass(frozen=True)
class Job:
    """A command to run in an image, on a node of one kind."""

    kind: NodeKind
    image: str
    command: Sequence[str]


def column_flags(columns: Columns) -> dict[str, Any]:
    """Return the options that make a Job read its data in this way."""
    return {
        "text_column": columns.text,
        "text_pair_column": columns.text_pair,
        "label_column": columns.label,
        "sheet": columns.sheet,
        "header": columns.header is True,
        "no_header": columns.header is False,
        "skip_bad_rows": columns.skip_bad_rows,
    }


def cpu_name(machine: Machine) -> str:
    """Describe a node's CPU, without the share of it that one Job could use."""
    return replace(machine, usable_cpus=None).summary()


def run_on_each_kind(
    fleet: Fleet, command: str, flags: Mapping[str, Any], result_type: type[_Result], timeout: float
) -> list[tuple[NodeKind, _Result | str]]:
    """Run `toolkit COMMAND` on the image's model. Return each Job's Result, or why it gave none.

    `flags` has the command's options by their Python names. `timeout` is for a Job to start.
    """
    image = checked_reference(str(fleet.image), "--image")
    flags = {**flags, "trust_code": fleet.trust_code}
    words = ["toolkit", command, f"{ROOT}/model", "--trust-pickle", "--json", *_words(flags)]
    with closing(Cluster(fleet.namespace)) as cluster:
        kinds = cluster.kinds()
        known = {name for own in kinds for name in (own.name, own.labels[TYPE_LABEL]) if name}
        for name in fleet.price.keys() - known:
            progress.warn(
                f"The cluster has no node of the type {name}. {suggest(name, sorted(known))}"
            )
        jobs = [Job(kind, image, words) for kind in kinds]
        results = run_jobs(cluster, fleet, command, jobs, result_type, timeout)
    return list(zip(kinds, results, strict=True))


def run_jobs(
    cluster: Cluster,
    fleet: Fleet,
    title: str,
    jobs: Sequence[Job],
    result_type: type[_Result],
    timeout: float,
) -> list[_Result | str]:
    """Run Jobs whose names start with `title`. Return each one's Result, or why it gave none."""
    import yaml

    claim = fleet.data_volume and fleet.data_volume.partition(":")[0]
    in_turn = bool(claim and not cluster.is_shared(claim) and len(jobs) > 1)
    if in_turn:
        progress.note(f"The Jobs run in turn, as {claim} may not serve several nodes at once.")
    run, manifests = secrets.token_hex(4), {}
    for index, job in enumerate(jobs):
        name = f"toolkit-{title}-{run}-{index}"
        text = render(
            "job.yaml",
            name=name,
            labels=job.kind.labels,
            image=job.image,
            # Kubernetes expands $(NAME) in arguments, unless the sign is doubled.
            args=[word.replace("$", "$$") for word in job.command],
            cpus=int(fleet.cpus or _JOB_CPUS),
            memory_mib=fleet.memory_mib,
            claim=claim,
            data_mount=DATA_MOUNT,
            seconds=MAX_JOB_SECONDS,
            packed_variable=PACKED_VARIABLE,
        )
        manifests[name] = yaml.safe_load(text)
    outcomes = cluster.run(manifests, timeout, in_turn=in_turn)
    return [_read_result(outcomes[name], result_type) for name in manifests]


def _words(flags: Mapping[str, Any]) -> list[str]:
    """Spell out the options that have a value as a command line."""
    words = []
    for name, value in flags.items():
        if isinstance(value, Mapping):
            value = [f"{key}={item}" for key, item in value.items()]
        if value is True:
            words.append(flag_for(name))
        elif value not in (None, False, [], [None]):
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            words.append(f"{flag_for(name)}={text}")
    return words


def _read_result(outcome: JobOutcome, result_type: type[_Result]) -> _Result | str:
    """Find the Result in a Job's log, which holds its progress too."""
    if outcome.fault:
        return outcome.fault
    try:
        packed = unpack(outcome.log)
    except ValueError as error:
        return (
            f"Its Result cannot be read from the pod's log, as {error}. The kubelet's "
            "containerLogMaxSize must be at least its default, 10Mi."
        )
    try:
        # An image from an earlier toolkit prints its Result as it is.
        text = packed or outcome.log[outcome.log.rindex('{"schema"') :]
        document, _ = json.JSONDecoder().raw_decode(text)
        return TypeAdapter(result_type).validate_python(document)
    except (TypeError, LookupError, ValueError, RecursionError, InputError):
        return "Its log holds no Result. Was the image made by `toolkit build` with a MODEL?"
