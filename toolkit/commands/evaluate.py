"""`toolkit eval`: accuracy on labelled data, and every output's agreement with a baseline."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit.benchmark.choices import Names, split_names, variants_named
from toolkit.benchmark.fleet import check_fleet_options
from toolkit.commands.build import origin_in_image
from toolkit.data import Columns, DatasetSpec
from toolkit.data.queries import with_query_options
from toolkit.deploy.executors import RuntimeSpec, open_executor
from toolkit.deploy.fleet import Fleet
from toolkit.errors import InputError
from toolkit.evaluation.fleet import eval_fleet
from toolkit.evaluation.variants import EvalRequest, evaluate_variants
from toolkit.files import using_home
from toolkit.hardware import detect
from toolkit.models.recipes import recipes_from
from toolkit.models.resolve import resolve
from toolkit.models.spec import ModelName, ModelSpec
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
    answers_on_disk: bool = False,
    split: str | None = None,
    qrels: str | Path | None = None,
    candidates: str | Path | None = None,
    depth: int | None = None,
    **other_options: Any,
) -> EvalResult:
    """Score each variant on each backend. With `max_drop`, the result says whether all `passed`.

    With `answers_on_disk`, `expected` and each row's `predicted` are sequences that read from
    temporary files instead of tuples, which keeps memory flat for millions of examples.

    `split`, `qrels`, `candidates` and `depth` are for a folder of queries and documents.
    """
    task_options = with_query_options(task_options, split, qrels, candidates, depth)
    request = EvalRequest(
        data=DatasetSpec.of(data or "", columns, task_options, label_map, limit),
        variants=split_names(variant),
        max_drop=max_drop,
        answers_on_disk=answers_on_disk,
    )
    if fleet := Fleet.taken_from(other_options):
        check_fleet_options([model], other_options)
        return eval_fleet(fleet, split_names(backend), request, baseline, timeout)

    if not data:
        raise InputError("--data is missing or empty.", "Give it a folder or a file of examples.")
    runtime = RuntimeSpec.taken_from(other_options, split_names(backend))
    other_options["columns"] = columns
    recipes = recipes_from(other_options, variants_named(variant), detect(), should_verify=False)
    spec = ModelSpec(model=model, **other_options).for_inputs(data)

    origin = None if model is None else resolve(spec.beside(baseline))
    other = None if baseline is None else resolve(spec.for_baseline(baseline))
    with open_executor(runtime) as executor:
        origin = origin or origin_in_image(executor, spec.trust_code)
        return evaluate_variants(origin, other, request, recipes, executor)
