"""`toolkit compare`: whether a new Result or Bundle is surely worse than an old one."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.benchmark.head_to_head import compare_speed
from toolkit.benchmark.on_data import TimingData
from toolkit.bundle import INFO_FILE
from toolkit.commands.evaluate import evaluate
from toolkit.data import Columns, DatasetSpec
from toolkit.deploy.executors import RuntimeSpec, open_executor
from toolkit.errors import InputError
from toolkit.evaluation.scoring import no_verdict
from toolkit.files import scratch_folder, using_home
from toolkit.models.resolve import resolve
from toolkit.models.spec import ModelSpec
from toolkit.results.noise import worst_noise
from toolkit.results.records import CompareResult, CompareRow, EvalResult
from toolkit.results.regressions import Tolerance, compare_rows, comparison_warnings
from toolkit.results.saved import read_result
from toolkit.results.statistics import paired_drop


@using_home()
def compare(
    old: Any,
    new: Any,
    *,
    max_slowdown: float = 5.0,
    max_drop: float = 0.5,
    duration: float = 3.0,
    data: str | Path | None = None,
    columns: Columns | None = None,
    label_map: Mapping[str, str] | None = None,
    trust_pickle: bool = False,
    trust_code: bool = False,
) -> CompareResult:
    """Compare two Results, or time two models for `duration` seconds each and score them on `data`.

    A row has regressed only if the whole of its 95% interval is past the limit.
    """
    numbers = {"--max-slowdown": max_slowdown, "--max-drop": max_drop, "--duration": duration}
    for option, value in numbers.items():
        if not 0 <= value < math.inf:
            raise InputError(f"{option} cannot be {value}.", "Give a number from 0 up.")
    tolerance = Tolerance(max_slowdown, max_drop)
    if _is_result(old) != _is_result(new) or (data and _is_result(old)):
        raise InputError(
            "Give two Results, or two Bundles. --data is for Bundles.", "A Result is a .json file."
        )

    if _is_result(old):
        before, after = read_result(old), read_result(new)
        rows = list(compare_rows(before, after, tolerance))
        warnings = list(comparison_warnings(before, after))
        noise = worst_noise([before.noise, after.noise])
    else:
        spec = ModelSpec(trust_pickle=trust_pickle, trust_code=trust_code).for_inputs(data)
        first, second = (resolve(replace(spec, model=own)) for own in (old, new))
        with open_executor(RuntimeSpec()) as executor, scratch_folder() as folder:
            dataset = DatasetSpec.of(data, columns, None, label_map)
            timed_on = TimingData(dataset, folder) if data else None
            speed, noise = compare_speed(first, second, duration, tolerance, executor, timed_on)
        rows, warnings = [speed], list(filter(None, [noise.warning()]))
        if data:
            scored = evaluate(
                new,
                data,
                baseline=old,
                columns=columns,
                label_map=label_map,
                trust_pickle=trust_pickle,
                trust_code=trust_code,
            )
            rows.append(_accuracy_row(speed.name, scored, tolerance))
        else:
            warnings.append("Accuracy was not compared: that takes --data.")
    for warning in warnings:
        progress.warn(warning)
    return CompareResult(
        rows=tuple(rows),
        regressed=any(row.regressed for row in rows),
        max_slowdown=max_slowdown,
        max_drop=max_drop,
        warnings=tuple(warnings),
        contention=noise.contention,
        control=noise.control,
    )


def _is_result(given: Any) -> bool:
    if hasattr(given, "rows"):
        return True
    path = Path(given) if isinstance(given, str | os.PathLike) else None
    return bool(path and path.suffix.lower() == ".json" and path.name != INFO_FILE)


def _accuracy_row(name: str, scored: EvalResult, tolerance: Tolerance) -> CompareRow:
    new = scored.rows[0]
    # A model that is compared with itself has no baseline and no drop.
    old, drop = scored.baseline or new, new.drop or paired_drop(0, 0, new.samples)
    for output in new.outputs if new.metric == "agreement" else ():
        if output.uncertainty and output.is_within(tolerance.max_drop) is None:
            hint = f"{output.uncertainty} `toolkit get --output` saves the kinds in a Bundle."
            raise no_verdict(tolerance.max_drop, hint)
    row = CompareRow(name=name, metric=new.metric, old=old.value, new=new.value)
    return tolerance.judge_accuracy(row, drop)
