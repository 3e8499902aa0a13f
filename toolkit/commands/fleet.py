"""`bench --kube` and `eval --kube`: one Job for each kind of node, and their Results as one."""

import json
import math
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, fields, replace
from pathlib import PurePosixPath
from typing import Any, TypeVar

from pydantic import TypeAdapter

from toolkit import progress
from toolkit.benchmark.speedups import NO_CHANGE, across_races
from toolkit.commands.kube import DEFAULT_CPUS
from toolkit.data import Columns
from toolkit.deploy.dockerfile import ROOT
from toolkit.deploy.references import checked_reference
from toolkit.errors import InputError, suggest
from toolkit.execution.cluster import TYPE_LABEL, Cluster, Ending, NodeKind
from toolkit.execution.limits import parse_size
from toolkit.hardware import Machine, detect
from toolkit.rendering import render
from toolkit.results.records import BenchResult, BenchRow, EvalResult, EvalRow, noise_fields
from toolkit.results.statistics import WINNING_MARGIN, Estimate, unpaired_ratio

DATA_MOUNT = PurePosixPath("/mnt/data")
MAX_JOB_SECONDS = 6 * 3600

_Row = TypeVar("_Row", BenchRow, EvalRow)


@dataclass(frozen=True)
class Fleet:
    """The options of `--kube`."""

    image: str | None = None
    namespace: str | None = None
    cpus: float | None = None
    memory: str | int | None = None
    data_volume: str | None = None
    # Dollars an hour for a whole node, by its type.
    price: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> "Fleet | None":
        """Remove its own options from a function's keyword arguments. None without `kube`."""
        is_wanted = options.pop("kube", False)
        names = (
            [f.name for f in fields(cls)] if is_wanted else ["namespace", "data_volume", "price"]
        )
        given = {
            name: value for name in names if (value := options.pop(name, None)) not in (None, {})
        }
        if given and not is_wanted:
            raise InputError(f"{_flag(next(iter(given)))} is for a cluster.", "Add --kube.")
        return cls(**given) if is_wanted else None

    def __post_init__(self) -> None:
        if self.image is None:
            raise InputError("--kube needs --image.", "Make one with `toolkit build MODEL --push`.")
        checked_reference(self.image, "--image")
        if self.cpus is not None and not (1 <= self.cpus <= 4096 and self.cpus % 1 == 0):
            raise InputError(f"--cpus cannot be {self.cpus:g} on a cluster.", "Give whole CPUs.")
        for kind, dollars in self.price.items():
            if not 0 <= dollars < math.inf:
                raise InputError(
                    f"The price of {kind} cannot be {dollars}.", "Give dollars an hour."
                )

    def on_volume(self, path: object = "", *, from_root: bool = False) -> str:
        """Where a Job finds `path`, which counts from the PATH of --data-volume."""
        claim, colon, folder = (self.data_volume or "").partition(":")
        inner = PurePosixPath("" if from_root else folder.lstrip("/"), str(path or "").lstrip("/"))
        if not (colon and re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", claim)) or ".." in inner.parts:
            raise InputError(
                "On a cluster, data comes from --data-volume PVC:PATH.",
                "Give a PersistentVolumeClaim's name, and the data's path inside it.",
            )
        return str(DATA_MOUNT / inner)


def flags_for(options: Mapping[str, Any], refused: Mapping[str, Any]) -> list[str]:
    """The options as a command line. Any of `refused` that is set cannot reach a Job."""
    if name := next(
        (name for name, value in refused.items() if value not in (None, False, {})), None
    ):
        raise InputError(
            f"{_flag(name)} does not go with --kube.", "The image's own model is measured as it is."
        )
    flags = []
    for name, value in options.items():
        value = [f"{k}={v}" for k, v in value.items()] if isinstance(value, Mapping) else value
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        if value not in (None, False, [], [None]):
            # Kubernetes expands $(NAME) in arguments, unless the sign is doubled.
            flags.append(_flag(name) + f"={text.replace('$', '$$')}" * (value is not True))
    return flags


def task_flags(columns: Columns | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    named = {f"{name}_column": value for name, value in vars(columns or Columns()).items()}
    return {**named, **(options or {})}


def note_own_model(models: Sequence[object]) -> None:
    if any(models):
        progress.note("On a cluster, the image's own model is measured, whatever MODEL says.")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def bench_fleet(fleet: Fleet, flags: Sequence[str], timeout: float) -> BenchResult:
    rows: list[BenchRow] = []
    machines = {}
    for kind, document, fault in _documents(fleet, "bench", flags, timeout):
        found, fault = _rows(BenchRow, document, fault)
        if fault:
            blank: dict[str, Any] = dict.fromkeys(("model", "backend", "variant"), "")
            blank |= dict.fromkeys(("seq_len", "threads", "instances"))
            rows.append(BenchRow(**blank, batch=1, node=kind.name, error=fault))
            continue
        machines[kind.name] = machine = Machine.from_json(document["machine"])
        price = fleet.price.get(kind.name, fleet.price.get(kind.labels[TYPE_LABEL] or ""))
        rows += [
            replace(
                row, node=kind.name, cpu=_cpu(machine), cost_per_million=_cost(row, machine, price)
            )
            for row in found
        ]
    timed = [at for at, row in enumerate(rows) if not row.error]
    for at in timed:
        first = next(
            i
            for i in timed
            if (rows[i].batch, rows[i].seq_len) == (rows[at].batch, rows[at].seq_len)
        )
        rows[at] = replace(rows[at], speedup=_speedup(rows[at], rows[first]))
    best = max(timed, key=lambda at: rows[at].throughput or 0, default=None)
    is_clear = best is not None and all(
        _speedup(rows[best], rows[at]).low > WINNING_MARGIN for at in timed if at != best
    )
    return BenchResult(
        **_common(fleet, machines),
        **noise_fields(row.noise for row in rows),
        winner=best if is_clear else None,
        rows=tuple(rows),
    )


def _speedup(row: BenchRow, reference: BenchRow) -> Estimate:
    if row is reference:
        return NO_CHANGE
    ratio = unpaired_ratio(row.round_throughputs, reference.round_throughputs)
    return across_races(ratio, *((own.noise, own.threads or 1) for own in (row, reference)))


def eval_fleet(
    fleet: Fleet, flags: Sequence[str], max_drop: float | None, timeout: float
) -> EvalResult:
    rows: list[EvalRow] = []
    machines, expected = {}, ()
    for kind, document, fault in _documents(fleet, "eval", flags, timeout):
        found, fault = _rows(EvalRow, document, fault)
        if fault:
            rows.append(EvalRow(model="", backend="", variant="", node=kind.name, error=fault))
            continue
        machines[kind.name] = machine = Machine.from_json(document["machine"])
        rows += [replace(row, node=kind.name, cpu=_cpu(machine)) for row in found]
        expected = tuple(document["expected"])
    passed = None if max_drop is None else _passes(rows, max_drop)
    own: dict[str, Any] = {"data": fleet.data_volume, "max_drop": max_drop, "passed": passed}
    return EvalResult(
        **_common(fleet, machines), **own, baseline=None, rows=tuple(rows), expected=expected
    )


def _passes(rows: Sequence[EvalRow], max_drop: float) -> bool:
    outputs = [own for row in rows for own in row.outputs]
    unsure = [own for own in outputs if own.is_within(max_drop) is None]
    if unsure and not any(own.is_within(max_drop) is False for own in outputs):
        raise InputError(
            f"It cannot be told whether the drop is within {max_drop:g}.",
            f"Make the image's Bundle with --output-kind {unsure[0].name}=KIND.",
        )
    return all(row.drop and row.drop.value <= max_drop for row in rows)


def _common(fleet: Fleet, machines: dict[str, Machine]) -> dict[str, Any]:
    first = next(iter(machines.values()), None) or detect()
    return {"machine": first, "machines": machines, "runner": "kube", "image": fleet.image}


def _cpu(machine: Machine) -> str:
    return replace(machine, usable_cpus=None).summary()


def _cost(row: BenchRow, machine: Machine, price: float | None) -> float | None:
    """The row pays for the cores that it uses, as a share of its node's."""
    if price is None or not row.throughput:
        return None
    used = (row.threads or 1) * (row.instances or 1)
    share = min(used / (machine.physical_cores or machine.logical_cpus or used), 1)
    return price * share / 3600 / row.throughput * 1e6


def _documents(
    fleet: Fleet, command: str, flags: Sequence[str], timeout: float
) -> Iterator[tuple[NodeKind, Any, str | None]]:
    import yaml

    values = {
        "image": checked_reference(str(fleet.image), "--image"),
        "args": ["toolkit", command, f"{ROOT}/model", "--trust-pickle", "--json", *flags],
        "cpus": int(fleet.cpus or DEFAULT_CPUS),
        "memory_mib": parse_size(fleet.memory or "4g", "--memory", 16 << 20) >> 20,
        "claim": fleet.data_volume and fleet.on_volume() and fleet.data_volume.partition(":")[0],
        "data_mount": DATA_MOUNT,
        "seconds": MAX_JOB_SECONDS,
    }
    with closing(Cluster(fleet.namespace)) as cluster:
        run = secrets.token_hex(4)
        kinds = {f"toolkit-{command}-{run}-{at}": own for at, own in enumerate(cluster.kinds())}
        known = {
            name for own in kinds.values() for name in (own.name, own.labels[TYPE_LABEL]) if name
        }
        for name in fleet.price.keys() - known:
            progress.warn(
                f"The cluster has no node of the type {name}. {suggest(name, sorted(known))}"
            )
        jobs = {
            name: yaml.safe_load(render("job.yaml", name=name, labels=own.labels, **values))
            for name, own in kinds.items()
        }
        endings = cluster.run(jobs, timeout)
    return ((kind, _document(endings[name]), endings[name].fault) for name, kind in kinds.items())


def _document(ending: Ending) -> Any:
    """The log has the job's progress too."""
    start = ending.log.rfind('{"schema"')
    try:
        return json.JSONDecoder().raw_decode(ending.log, start)[0] if start >= 0 else None
    except (ValueError, RecursionError):
        return None


def _rows(kind: type[_Row], document: Any, fault: str | None) -> tuple[list[_Row], str | None]:
    try:
        if not fault:
            Machine.from_json(document["machine"])
            return [TypeAdapter(kind).validate_python(row) for row in document["rows"]], None
    except (TypeError, LookupError, ValueError, InputError):
        fault = "Its log holds no Result. Was the image made by `toolkit build` with a MODEL?"
    return [], fault
