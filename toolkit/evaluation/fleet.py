"""`eval --kube`: the image's model scored on each kind of node, and the Results joined into one."""

from collections.abc import Sequence
from dataclasses import replace

from toolkit import progress
from toolkit.deploy.fleet import Fleet, column_flags, cpu_name, run_on_each_kind
from toolkit.errors import InputError
from toolkit.evaluation.scoring import no_verdict
from toolkit.evaluation.variants import EvalRequest
from toolkit.hardware import detect
from toolkit.models.spec import ModelName
from toolkit.results.records import EvalResult, EvalRow

# The options that name further files on the volume.
_FILES = {"qrels", "candidates"}


def eval_fleet(
    fleet: Fleet,
    backends: Sequence[str],
    request: EvalRequest,
    baseline: ModelName | None,
    timeout: float,
) -> EvalResult:
    """Score on each kind of node, with the data and the baseline read from the volume."""
    data, max_drop = request.data, request.max_drop
    if max_drop is not None and baseline is None:
        raise InputError(
            "On a cluster, --max-drop needs a --baseline.", "Give a Bundle's path on the volume."
        )
    flags = {
        "data": fleet.on_volume(data.source),
        "limit": data.limit,
        "label_map": data.label_map,
        "backend": backends,
        "variant": request.variants,
        "baseline": baseline and fleet.on_volume(baseline, from_root=True),
        **column_flags(data.columns),
        **data.task_options,
    }
    flags |= {name: fleet.on_volume(flags[name], from_root=True) for name in _FILES & flags.keys()}
    rows, results = [], {}
    for kind, result in run_on_each_kind(fleet, "eval", flags, EvalResult, timeout):
        if isinstance(result, str):
            rows.append(EvalRow(model="", backend="", variant="", node=kind.name, error=result))
            continue
        if any(row.samples and not row.predicted for row in result.rows):
            progress.warn(
                f"The answers from {kind.name} were too many for its pod's log, so the Result has "
                "only its scores. To get the answers, use --limit."
            )
        results[kind.name] = result
        rows += [replace(row, node=kind.name, cpu=cpu_name(result.machine)) for row in result.rows]
    first = next(iter(results.values()), None)
    return EvalResult(
        machine=first.machine if first else detect(),
        machines={node: result.machine for node, result in results.items()},
        runner="kube",
        image=fleet.image,
        data=str(fleet.data_volume),
        max_drop=max_drop,
        passed=None if max_drop is None else _passes(rows, max_drop),
        baseline=None,
        rows=tuple(rows),
        expected=first.expected if first else (),
    )


def _passes(rows: Sequence[EvalRow], max_drop: float) -> bool:
    outputs = [output for row in rows for output in row.outputs]
    verdicts = [output.is_within(max_drop) for output in outputs]
    if None in verdicts and False not in verdicts:
        name = outputs[verdicts.index(None)].name
        raise no_verdict(max_drop, f"Make the image's Bundle with --output-kind {name}=KIND.")
    return all(row.drop and row.drop.value <= max_drop for row in rows)
