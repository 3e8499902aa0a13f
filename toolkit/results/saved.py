"""Reading back a Result that `--json` printed for bench, eval or tune, in any release."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from toolkit.bundle import Tuning
from toolkit.data.text_files import read_text
from toolkit.errors import InputError
from toolkit.hardware import Machine
from toolkit.results.noise import Noise, worst_noise
from toolkit.results.records import BenchResult, BenchRow, EvalResult, EvalRow, TuneResult, TuneRow

SCHEMA = 1
MAX_RESULT_BYTES = 256 << 20

Row = BenchRow | EvalRow

_RESULT_TYPES = {"bench": BenchResult, "eval": EvalResult, "tune": TuneResult}


@dataclass(frozen=True)
class Saved:
    """A Result that was read back, with what its three kinds have in common."""

    result: BenchResult | EvalResult | TuneResult
    # The subcommand that made it: bench, eval or tune.
    kind: str
    # How messages refer to it, which is usually by its path.
    name: str
    # The words that ran it. A Result that was made in Python has none.
    command: tuple[str, ...]

    @cached_property
    def rows(self) -> tuple[Row, ...]:
        """Every row, with eval's baseline among them, and tune's candidates as rows of bench."""
        result = self.result
        if isinstance(result, TuneResult):
            return tuple(_as_bench_row(result.model, row) for row in result.candidates)
        baseline = result.baseline if isinstance(result, EvalResult) else None
        return (baseline, *result.rows) if baseline and baseline not in result.rows else result.rows

    @property
    def machines(self) -> Mapping[str, Machine]:
        """The Machines by kind of node. Outside a cluster there is one, under the empty name."""
        by_node = {} if isinstance(self.result, TuneResult) else self.result.machines
        return by_node or {"": self.result.machine}

    @property
    def noise(self) -> Noise:
        return worst_noise(row.noise for row in self.rows if isinstance(row, BenchRow))

    def evidence_warning(self) -> str | None:
        """Warn of an agreement from a release that compared only one entry of one output."""
        result = self.result
        if isinstance(result, TuneResult):
            scored = [row for row in result.candidates if row.search]
            metrics = [result.metric] if scored and not any(row.outputs for row in scored) else []
        elif isinstance(result, EvalResult):
            metrics = [row.metric for row in result.rows if not row.outputs]
        else:
            stored = [row.accuracy for row in result.rows if row.accuracy]
            metrics = [own.metric for own in stored if "outputs" not in own.model_fields_set]
        if "agreement" not in metrics:
            return None
        return (
            f"The agreement in {Path(self.name).name} compared only the largest entry of one "
            "output, which is no proof unless the model is a classifier. Run eval again."
        )


def read_result(source: Any) -> Saved:
    """Read a Result from a file, or from what one of toolkit's functions returned."""
    if hasattr(source, "to_json"):
        return _validate(source.to_json(), "the Result")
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
    return _validate(document, str(path))


def tuning_result(tuning: Tuning, name: str) -> TuneResult:
    """Return the Result that a tuned Bundle has as its evidence."""
    result = _validate({**tuning.evidence, "path": ""}, name).result
    if not isinstance(result, TuneResult):
        raise _unusable(name, "it has no candidates")
    return result


def describe_settings(row: Row) -> dict[str, str]:
    """Put into words each setting that may tell a row from others. Those it lacks are empty."""
    words = {
        "model": row.model,
        "node": row.node or "",
        "variant": row.variant,
        "backend": row.backend,
        **dict.fromkeys(("layout", "size", "batch", "load"), ""),
    }
    if isinstance(row, EvalRow):
        return words
    if row.threads:
        words["layout"] = f"{row.instances}x{row.threads}"
    if row.seq_len or row.features:
        words["size"] = f"{row.seq_len} tokens" if row.seq_len else f"{row.features} features"
    if row.new_tokens:
        words["size"] = f"{row.seq_len} tokens in, {row.new_tokens} out"
    words["batch"] = f"batch {row.batch:,}"
    if load := row.load:
        words["load"] = f"{load.rate:g} requests/s" if load.rate else f"{load.concurrency} at once"
    return words


def _as_bench_row(model: str, row: TuneRow) -> BenchRow:
    return BenchRow(
        model=model,
        backend=row.backend or "",
        variant=row.name,
        batch=row.batch or 1,
        threads=row.threads,
        instances=row.instances,
        latency_ms=row.latency_ms,
        throughput=row.throughput,
        speedup=row.speedup,
        bundle_checksum=row.bundle_checksum,
        contention=row.contention,
        control=row.control,
    )


def _validate(document: Mapping[str, Any], name: str) -> Saved:
    kind = "tune" if "candidates" in document else "eval" if "data" in document else "bench"
    try:
        result: Any = TypeAdapter(_RESULT_TYPES[kind]).validate_python(document)
        return Saved(result, kind, name, tuple(map(str, document.get("command", ()))))
    except ValidationError as error:
        problem = error.errors()[0]
        raise _unusable(name, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except (TypeError, LookupError):
        raise _unusable(name, "its machine, its metrics or its command is malformed") from None


def _unusable(name: object, cause: str) -> InputError:
    return InputError(
        f"{name} is not a Result of bench, eval or tune: {cause}.",
        "Save one as in `toolkit bench MODEL --json > result.json`.",
    )
