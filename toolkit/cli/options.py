"""Options and option groups, each declared once."""

import re
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import click

from toolkit import progress
from toolkit.backends import BACKENDS
from toolkit.cli.help import SectionOption

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

VARIANT_NAMES = "float, bf16, int8, pruned or pruned-int8"
# Help does not look for plug-ins, which would slow every command's start.
_BACKEND_NAMES = f"{', '.join(BACKENDS.built_in)} or a plug-in"


class CommaList(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """`a,b,c`. With `numbers`, each is a whole number from 1 up, or one of `words`."""

    name = "list"

    def __init__(self, *, numbers: bool = False, words: tuple[str, ...] = ()) -> None:
        self._numbers, self._words = numbers, words

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        items = [item.strip() for item in str(value).split(",") if item.strip()]
        if not items:
            self.fail("the list is empty.", param, ctx)
        if not self._numbers:
            return items
        for item in items:
            if item not in self._words and not re.fullmatch(r"0*[1-9][0-9]{0,6}", item):
                allowed = " or ".join(["a whole number from 1 to 9,999,999", *self._words])
                self.fail(f"{item!r} is not {allowed}.", param, ctx)
        return [item if item in self._words else int(item) for item in items]


class Duration(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]*)?|\.[0-9]+)\s*(ms|s|m|h)", str(value))
        if not match or not float(match[1]):
            self.fail(f"{value!r} is not a duration with a unit, such as 30s or 2m.", param, ctx)
        return float(match[1]) * {"ms": 0.001, "s": 1, "m": 60, "h": 3600}[match[2]]


def _shapes(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    shapes = {}
    for value in filter(None, ",".join(values).split(",")):
        name, _equals, sizes = value.rpartition("=")
        if not name or not re.fullmatch(r"[1-9][0-9]{0,6}(x[1-9][0-9]{0,6})*", sizes):
            raise click.BadParameter(f"{value!r} is not of the form NAME=1x3x224x224.")
        shapes[name] = tuple(map(int, sizes.split("x")))
    return shapes


def _output_kinds(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    kinds: dict[str, str] = {}
    for value in values:
        name, _equals, kind = value.rpartition("=")
        if not name or not kind:
            raise click.BadParameter(f"{value!r} is not of the form NAME=KIND, as in out=scores.")
        if kinds.setdefault(name, kind) != kind:
            raise click.BadParameter(f"{name} is given two kinds, {kinds[name]} and {kind}.")
    return kinds


def _group(*options: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def _prices(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, float]:
    try:
        pairs = (own.rsplit("=", 1) for own in ",".join(values).split(",") if own)
        return {kind: float(dollars.lstrip("$")) for kind, dollars in pairs}
    except ValueError:
        raise click.BadParameter("write it as in m7a.large=0.116.") from None


def _completing(names: Callable[[], list[str]]) -> Callable[..., list[str]]:
    """For the last item of a list."""

    def complete(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
        start, comma, last = typed.rpartition(",")
        return [start + comma + own for own in names() if own.startswith(last)]

    return complete


def _complete_model(_: click.Context, __: click.Parameter, typed: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    from toolkit.models.sources.manifests import entries

    names = [name for name in entries() if name.startswith(typed)]
    return names or [CompletionItem(typed, "file")]


def model_argument(name: str = "model", **more: Any) -> Decorator:
    return click.argument(name, shell_complete=_complete_model, **more)


_making = partial(click.option, cls=SectionOption, heading="Making int8 and pruned variants")
_model = partial(click.option, cls=SectionOption, heading="Describing a model")
_data = partial(click.option, cls=SectionOption, heading="Reading a table")
_task = partial(click.option, cls=SectionOption, heading="For some tasks")
_where = partial(click.option, cls=SectionOption, heading="Where to run")

complete_variant = _completing(lambda: re.split(", | or ", VARIANT_NAMES))
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document on stdout."
)
api_key_option = click.option(
    "--api-key", envvar="TOOLKIT_API_KEY", metavar="KEY", help="The server's; or TOOLKIT_API_KEY."
)
target_option = click.option(
    "--target", metavar="CAPTURE", help="Choose for this CPU: a capture, or a name such as zen4."
)
backends_option = click.option(
    "--backend",
    type=CommaList(),
    metavar="NAME,...",
    shell_complete=_completing(BACKENDS.names),
    help=f"Any of {_BACKEND_NAMES}.",
)
backend_option = click.option(
    "--backend",
    metavar="NAME",
    shell_complete=_completing(BACKENDS.names),
    help=f"One of {_BACKEND_NAMES}.",
)
variant_option = click.option(
    "--variant",
    metavar="NAME",
    shell_complete=complete_variant,
    help=f"{VARIANT_NAMES}. By default a Bundle's own, otherwise float.",
)
_BASE_IMAGE = "What to build on. By default TOOLKIT_BASE_IMAGE, or the slim Python image."
calibration_option = _making(
    "--calibration",
    metavar="PATH",
    help="Unlabelled photos, texts or an .npz file, to fit int8 and pruning to.",
)

# These groups reach the Python API unchanged, as keyword arguments.
making_options = _group(
    calibration_option,
    _making(
        "--prune",
        type=float,
        metavar="RATIO",
        help="The share of the compute that a pruned variant removes (0.25).",
    ),
    _making(
        "--prune-by",
        metavar="PART",
        help="weights (the default), or a vision model's positions: pixels or tokens.",
    ),
    _making(
        "--recipe",
        metavar="NAME",
        help="For int8: plain, fitted (the default with --calibration) or static.",
    ),
)
image_options = _group(
    variant_option,
    backend_option,
    target_option,
    click.option("--base-image", metavar="REF", help=_BASE_IMAGE),
    making_options,
)
where_options = _group(
    _where("--container", is_flag=True, help="Run in an image, building it if need be."),
    _where("--image", metavar="REF", help="Run in this image, made by `toolkit build`."),
    _where("--base-image", metavar="REF", help=_BASE_IMAGE),
    _where("--cpus", type=float, metavar="N", help="Use no more than this many CPUs."),
    _where("--cpuset", metavar="0-3,8", help="Use only these CPUs."),
    _where("--numa-node", type=int, metavar="N", help="Use only this NUMA node."),
    _where("--memory", metavar="SIZE", help="A container's memory limit, such as 2g."),
)
kube_options = _group(
    _where("--kube", is_flag=True, help="Run --image on each kind of node in the cluster."),
    _where("--namespace", metavar="NAME", help="With --kube: by default the context's own."),
    _where("--data-volume", metavar="PVC:PATH", help="With --kube: where the data is."),
)
price_option = _where(
    "--price",
    multiple=True,
    callback=_prices,
    metavar="TYPE=DOLLARS",
    help="With --kube: a node's price for an hour.",
)
trust_option = _model(
    "--trust-pickle", is_flag=True, help="Load a pickled model, which can run code."
)
describing_options = _group(
    _model("--revision", help="A Hugging Face model's commit, tag or branch."),
    _model("--task", help="What the model does, such as text-classification or ner."),
    _model("--labels", metavar="FILE", help="The classes' names, one a line; or imagenet."),
    _model("--input-name", metavar="NAME", help="The input or layer that takes the data."),
    _model("--output-name", metavar="NAME", help="The output or layer that holds the scores."),
    _model(
        "--output-kind",
        "output_kinds",
        multiple=True,
        callback=_output_kinds,
        metavar="NAME=KIND",
        help="How to compare an output with float's: classes[:AXIS], scores, values, embedding "
        "or ignore.",
    ),
    _model(
        "--shape",
        "shapes",
        multiple=True,
        callback=_shapes,
        metavar="NAME=1x3x224x224",
        help="An input's size, where the model leaves it free.",
    ),
    _model(
        "--preprocess",
        metavar="RECIPE",
        help="imagenet, imagenet-bicubic, crop, cropwithmeansub, bilinear, a "
        "preprocessor_config.json or a tokenizer.json.",
    ),
    _model(
        "--max-length", type=click.IntRange(4, 1 << 20), metavar="N", help="Cut texts to N tokens."
    ),
    trust_option,
    _model("--weights", metavar="PATH", help="A checkpoint for a zoo entry's network."),
)
model_options = _group(
    describing_options,
    _model("--features", type=int, metavar="N", help="Columns for a zoo estimator (10)."),
)


_TASK_OPTIONS = {
    "candidate_labels": _task(
        "--candidate-labels", metavar="A,B,...", help="For zero-shot: the labels to choose among."
    ),
    "hypothesis_template": _task(
        "--hypothesis-template", metavar="TEXT", help="For zero-shot: 'This example is {}.'"
    ),
    "multi_label": _task(
        "--multi-label", is_flag=True, default=None, help="For zero-shot: score each label alone."
    ),
    "top_k": _task(
        "--top-k", type=click.IntRange(1), metavar="N", help="Classes (5) or answers (1) to show."
    ),
    "aggregation_strategy": _task(
        "--aggregation-strategy",
        metavar="NAME",
        help="For entities: none, simple, first (the default), average or max.",
    ),
    "pooling": _task(
        "--pooling/--no-pooling",
        default=None,
        help="For features: one embedding (the default), or each token's state.",
    ),
}


def _named_values(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    import json

    options: dict[str, Any] = {}
    for value in values:
        name, equals, text = value.partition("=")
        if not name or not equals:
            raise click.BadParameter(f"{value!r} is not of the form NAME=VALUE, as in stride=64.")
        try:
            options[name] = json.loads(text) if text.startswith("[") else text
        except (ValueError, RecursionError):
            options[name] = text
    return options


_any_task_option = _task(
    "--task-option",
    multiple=True,
    callback=_named_values,
    metavar="NAME=VALUE",
    help="Any other option of the task's pipeline. Write a list as JSON.",
)


def task_options(*, shaping: bool) -> Decorator:
    """Give the command `task_options`. `shaping` adds those that only change how results look."""
    names = list(_TASK_OPTIONS)[: None if shaping else 3]

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @_group(*(_TASK_OPTIONS[name] for name in names), _any_task_option)
        @wraps(function)
        def with_task_options(**arguments: Any) -> Any:
            flags = {name: arguments.pop(name) for name in names}
            given = {name: value for name, value in flags.items() if value is not None}
            others = arguments.pop("task_option")
            return function(**arguments, task_options=others | given)

        return with_task_options

    return decorate


def data_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hands the command `columns` and `label_map`, if it has a use for that."""

    @_group(
        _data("--text-column", metavar="NAME", help="A table's column of texts."),
        _data("--text-pair-column", metavar="NAME", help="The second text of each pair."),
        _data("--label-column", metavar="NAME", help="A table's column of labels."),
        _data(
            "--label-map", metavar="A=B,...", help="The model's class for each label in the data."
        ),
    )
    @wraps(function)
    def with_columns(**arguments: Any) -> Any:
        from inspect import signature

        from toolkit.data import Columns, parse_label_map

        names = ("text_column", "text_pair_column", "label_column")
        arguments["columns"] = Columns(*(arguments.pop(name) for name in names))
        label_map = arguments.pop("label_map")
        if label_map and "label_map" in signature(function).parameters:
            arguments["label_map"] = parse_label_map(label_map)
        elif label_map:
            progress.warn("--label-map is not used: only eval and tune read labels.")
        return function(**arguments)

    return with_columns
