"""Reading a Result that `--json` printed: of bench, eval or tune, and of any release."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, ValidationError

from toolkit.bundle import Accuracy
from toolkit.data.text_files import read_text
from toolkit.errors import InputError
from toolkit.hardware import Machine
from toolkit.hardware.contention import Contention
from toolkit.results.noise import Control, Noise, worst_noise

SCHEMA = 1
MAX_RESULT_BYTES = 256 << 20

_Amount = Annotated[float, Field(ge=0, le=1e15)]
_Count = Annotated[int, Field(ge=1, le=10**9)]
_Percent = Annotated[float, Field(ge=0, le=100)]
_Ratio = Annotated[float, Field(ge=1e-15, le=1e15)]
_Machine = Annotated[Any, BeforeValidator(lambda own: Machine.from_json(dict(own)))]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)


class Interval(_Part):
    value: FiniteFloat
    low: FiniteFloat
    high: FiniteFloat


class _Latency(_Part):
    p50: _Amount
    p90: _Amount
    p99: _Amount


class _Load(_Part):
    concurrency: _Count | None = None
    rate: _Amount | None = None


class _Score(_Part):
    drop: Interval


class _Contention(_Part):
    other_processes_percent: _Percent
    stolen_percent: _Percent
    throttled_percent: _Percent
    is_busy: bool


class _Control(_Part):
    value: _Ratio
    low: _Ratio
    high: _Ratio


class SavedRow(_Part):
    """What any kind of row may have."""

    model: str = ""
    backend: str | None = None
    variant: str
    node: str | None = None
    bundle_checksum: str | None = None
    error: str | None = None
    # Of bench and tune.
    batch: _Count | None = None
    seq_len: _Count | None = None
    features: _Count | None = None
    threads: _Count | None = None
    instances: _Count | None = None
    load: _Load | None = None
    latency_ms: _Latency | None = None
    throughput: _Amount | None = None
    speedup: Interval | None = None
    cost_per_million: _Amount | None = None
    accuracy: Accuracy | None = None
    samples_ms: tuple[_Amount, ...] = ()
    round_throughputs: tuple[_Amount, ...] = ()
    contention: _Contention | None = None
    control: _Control | None = None
    # Of eval and tune. It is absent where only the largest entry of one output was compared.
    outputs: tuple[Any, ...] | None = None
    # Of eval.
    metric: str | None = None
    value: FiniteFloat | None = None
    low: FiniteFloat | None = None
    high: FiniteFloat | None = None
    samples: int | None = None
    drop: Interval | None = None
    predicted: tuple[Any, ...] = ()
    # Of tune.
    name: str | None = None
    status: str | None = None
    reason: str | None = None
    search: _Score | None = None
    confirmed: _Score | None = None

    @property
    def noise(self) -> Noise:
        return Noise(
            Contention(**self.contention.model_dump()) if self.contention else None,
            Control(**self.control.model_dump()) if self.control else None,
        )

    def settings(self) -> dict[str, str]:
        """In words, what may tell it from the other rows. Those that it lacks are empty."""
        load = self.load
        return {
            "model": self.model,
            "node": self.node or "",
            "variant": self.name or self.variant,
            "backend": self.backend or "",
            "layout": f"{self.instances}x{self.threads}" if self.threads else "",
            "size": f"{self.seq_len} tokens"
            if self.seq_len
            else f"{self.features} features" * bool(self.features),
            "batch": f"batch {self.batch:,}" if self.batch else "",
            "load": (f"{load.rate:g} requests/s" if load.rate else f"{load.concurrency} at once")
            if load
            else "",
        }


class Saved(_Part):
    kind: Literal["bench", "eval", "tune"]
    name: str
    machine: _Machine
    machines: dict[str, _Machine] = Field(default_factory=dict)
    runner: str = "process"
    command: tuple[str, ...] = ()
    rows: tuple[SavedRow, ...] = Field(min_length=1)
    data: str | None = None
    # Of tune.
    metric: str | None = None
    expected: tuple[Any, ...] = ()
    max_drop: FiniteFloat | None = None
    max_p99_ms: FiniteFloat | None = None
    max_rate: FiniteFloat | None = None

    def noise_warning(self) -> str | None:
        """Why its timings should not be trusted, if they should not."""
        return worst_noise(row.noise for row in self.rows).warning()

    def evidence_warning(self) -> str | None:
        """Why its agreement may prove nothing, if it compared one entry of one output."""
        metrics = {own.metric or self.metric for own in self.rows if own.outputs is None}
        known = (own.accuracy for own in self.rows if own.accuracy)
        metrics |= {own.metric for own in known if "outputs" not in own.model_fields_set}
        if "agreement" not in metrics:
            return None
        return (
            f"The agreement in {Path(self.name).name} compared only the largest entry of one "
            "output, which is no proof unless the model is a classifier. Run eval again."
        )


def read_result(source: Any) -> Saved:
    """From a file, or from what one of toolkit's functions returned."""
    if hasattr(source, "to_json"):
        return _validated(source.to_json(), "the Result")
    path = Path(source)
    if path.is_file() and path.stat().st_size > MAX_RESULT_BYTES:
        raise _unusable(path, f"it is over the limit of {MAX_RESULT_BYTES >> 20} MiB")
    try:
        document = json.loads(read_text(path))
    except (ValueError, RecursionError):
        raise _unusable(path, "it is not valid JSON") from None
    version = document.get("schema") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise _unusable(path, "it has no schema")
    if version > SCHEMA:
        raise InputError(
            f"{path} has schema {version}; this toolkit reads up to {SCHEMA}.", "Upgrade toolkit."
        )
    return _validated(document, path)


def _validated(document: Mapping[str, Any], name: object) -> Saved:
    kind = "tune" if "candidates" in document else "eval" if "data" in document else "bench"
    fields = {**document, "kind": kind, "name": str(name)}
    try:
        if kind == "tune":
            fields["rows"] = [{"model": document["model"], **row} for row in document["candidates"]]
        elif (baseline := document.get("baseline")) and baseline not in document["rows"]:
            fields["rows"] = [baseline, *document["rows"]]
        return Saved.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise _unusable(name, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except (TypeError, LookupError):
        raise _unusable(name, "its rows or its machine are missing") from None


def _unusable(name: object, cause: str) -> InputError:
    return InputError(
        f"{name} is not a Result of bench, eval or tune: {cause}.",
        "Save one as in `toolkit bench MODEL --json > result.json`.",
    )
