"""`toolkit eval`: accuracy on labelled data, and every output's agreement with a baseline."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit.benchmark.choices import Names, split_names, variants_named
from toolkit.benchmark.fleet import check_fleet_options
from toolkit.commands.build import origin_in_image
from toolkit.data import Columns
from toolkit.deploy.executors import ExecutorOptions, open_executor
from toolkit.deploy.fleet import Fleet
from toolkit.errors import InputError
from toolkit.evaluation.fleet import eval_fleet
from toolkit.evaluation.variants import EvalRequest, evaluate_variants
from toolkit.files import using_home
from toolkit.hardware import detect
from toolkit.models.resolve import ModelName, ModelOptions, resolve
from toolkit.models.variants import VariantOptions
from toolkit.results.records import EvalResult


@using_home()
def evaluate(
    model: ModelName | None,
    data: str | Path | None = None,
    *,
    variant: Names = None,
    backend: Names = None,
    limit: int | None = None,
    max_drop: float | None = None,
    baseline: ModelName | None = None,
    columns: Columns | None = None,
    label_map: Mapping[str, str] | None = None,
    task_options: Mapping[str, Any] | None = None,
    timeout: float = 120.0,
    **other_options: Any,
) -> EvalResult:
    """Score each variant on each backend. With `max_drop`, the result says whether all `passed`."""
    request = EvalRequest(
        data=str(data or ""),
        columns=columns or Columns(),
        label_map=label_map,
        task_options=task_options or {},
        limit=limit,
        backends=split_names(backend),
        variants=split_names(variant),
        max_drop=max_drop,
    )
    if fleet := Fleet.taken_from(other_options):
        check_fleet_options([model], other_options)
        return eval_fleet(fleet, request, baseline, timeout)

    if not request.data:
        raise InputError("--data is missing or empty.", "Give it a folder or a file of examples.")
    where = ExecutorOptions.taken_from(other_options)
    options = VariantOptions.taken_from(other_options, variants_named(variant), detect())
    options = replace(options, columns=request.columns, allows_unsound=True)
    described = ModelOptions(**other_options)

    origin = None if model is None else resolve(model, described)
    other = None if baseline is None else resolve(baseline, described.for_baseline(baseline))
    with open_executor(where) as executor:
        origin = origin or origin_in_image(executor)
        return evaluate_variants(origin, other, request, options, executor)
