"""The options and option groups that several commands share."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import click

from toolkit import progress
from toolkit.backends import BACKENDS
from toolkit.cli.help import SectionOption
from toolkit.cli.parameter_types import (
    CommaList,
    Duration,
    complete_model,
    list_completer,
    parse_output_kinds,
    parse_prices,
    parse_shapes,
)
from toolkit.techniques import ASKED_VARIANTS

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

VARIANT_NAMES = f"{', '.join(ASKED_VARIANTS[:-1])} or {ASKED_VARIANTS[-1]}"
DEFAULT_VARIANT_HELP = "Default: the Bundle's own variant, or else float."
# Help does not look for plug-ins, which would slow every command's start.
_BACKEND_NAMES = f"{', '.join(BACKENDS.built_in)} or a plug-in"


def option_group(*options: Decorator) -> Decorator:
    """Combine options into one decorator, which keeps their order in --help."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def model_argument(name: str = "model", **more: Any) -> Decorator:
    return click.argument(name, shell_complete=complete_model, **more)


_compression_option = partial(click.option, cls=SectionOption, heading="Quantization and pruning")
_model_option = partial(click.option, cls=SectionOption, heading="Describing the model")
_embedding_option = partial(click.option, cls=SectionOption, heading="Embeddings")
_search_option = partial(click.option, cls=SectionOption, heading="Queries and documents")
_table_option = partial(click.option, cls=SectionOption, heading="Reading the data")
_executor_option = partial(click.option, cls=SectionOption, heading="Where to run")

complete_variant = list_completer(lambda: list(ASKED_VARIANTS))
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as one JSON document."
)
api_key_option = click.option(
    "--api-key",
    envvar="TOOLKIT_API_KEY",
    metavar="KEY",
    help="The key that the server requires of its clients. Default: TOOLKIT_API_KEY.",
)


def _only_one(_: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len(set(values)) > 1:
        raise click.UsageError(
            f"{option.opts[0]} is given {len(values)} times, and this command works for one CPU. "
            "Run it once for each, and give the Bundles to `toolkit build`, which takes several."
        )
    return values[0] if values else None


_TARGET_HELP = (
    "The CPU to optimize for: a file from `toolkit detect --save`, or a name such as zen4. "
    "Default: this machine's."
)
target_option = click.option(
    "--target", multiple=True, callback=_only_one, metavar="CAPTURE", help=_TARGET_HELP
)
targets_option = click.option(
    "--target", multiple=True, metavar="CAPTURE", help=f"{_TARGET_HELP} Can be repeated."
)
backends_option = click.option(
    "--backend",
    type=CommaList(),
    metavar="NAME,...",
    shell_complete=list_completer(BACKENDS.names),
    help=f"The runtimes to use: any of {_BACKEND_NAMES}.",
)
backend_option = click.option(
    "--backend",
    metavar="NAME",
    shell_complete=list_completer(BACKENDS.names),
    help=f"The runtime to use: {_BACKEND_NAMES}.",
)
variant_option = click.option(
    "--variant",
    metavar="NAME",
    shell_complete=complete_variant,
    help=f"The variant to use: {VARIANT_NAMES}. {DEFAULT_VARIANT_HELP}",
)
_BASE_IMAGE_HELP = "The image to build on. Default: TOOLKIT_BASE_IMAGE, or the slim Python image."
calibration_option = _compression_option(
    "--calibration",
    metavar="PATH",
    help="Sample inputs to calibrate quantization and pruning on: images, texts or an .npz "
    "file. They need no labels.",
)

# The values of these groups are passed to the public functions as keyword arguments.
compression_options = option_group(
    calibration_option,
    _compression_option(
        "--prune",
        type=float,
        metavar="RATIO",
        help="The share of the compute that a pruned variant removes. Default: 0.25.",
    ),
    _compression_option(
        "--prune-by",
        metavar="PART",
        help="What to prune: weights (the default), or positions, which gives a vision model a "
        "lower resolution or fewer tokens.",
    ),
    _compression_option(
        "--recover",
        type=Duration(),
        help="Train a pruned variant for this long on --calibration, to make up for the pruning.",
    ),
    _compression_option(
        "--student",
        metavar="FAMILY",
        help="The network of a distilled variant: recurrent (the default) or pooled.",
    ),
    _compression_option(
        "--recipe",
        metavar="NAME",
        help="How to quantize to int8: plain (round-to-nearest), fitted (GPTQ) or static (GPTQ "
        "with fixed activation scales). Default: fitted with --calibration, or else plain.",
    ),
)
image_options = option_group(
    variant_option,
    backend_option,
    targets_option,
    click.option(
        "--name",
        multiple=True,
        metavar="NAME,...",
        help="The name under which each model is served. Those of one name are alternatives.",
    ),
    click.option("--base-image", metavar="REF", help=_BASE_IMAGE_HELP),
    click.option(
        "--package",
        multiple=True,
        metavar="REQUIREMENT",
        help="Add a package, such as scipy==1.16.2, or a wheel. Can be repeated.",
    ),
    click.option("--requirements", metavar="FILE", help="Add the packages that this file lists."),
    compression_options,
)
executor_options = option_group(
    _executor_option(
        "--container", is_flag=True, help="Run in a container, and build its image if necessary."
    ),
    _executor_option(
        "--image", metavar="REF", help="Run in this image, which `toolkit build` made."
    ),
    _executor_option("--base-image", metavar="REF", help=_BASE_IMAGE_HELP),
    _executor_option("--cpus", type=float, metavar="N", help="Use no more than this many CPUs."),
    _executor_option("--cpuset", metavar="0-3,8", help="Use only these CPUs."),
    _executor_option("--numa-node", type=int, metavar="N", help="Use only this NUMA node."),
    _executor_option("--memory", metavar="SIZE", help="A container's memory limit, such as 2g."),
)
kube_options = option_group(
    _executor_option(
        "--kube", is_flag=True, help="Run --image on each kind of node in the Kubernetes cluster."
    ),
    _executor_option(
        "--namespace",
        metavar="NAME",
        help="With --kube: the namespace for the Jobs. Default: that of kubectl's context.",
    ),
    _executor_option(
        "--data-volume",
        metavar="PVC:PATH",
        help="With --kube: the PersistentVolumeClaim that holds the data, and the path in it.",
    ),
)
tune_kube_options = option_group(
    _executor_option(
        "--kube",
        is_flag=True,
        help="Also time the accurate candidates on each kind of node in the Kubernetes cluster, "
        "and write a Bundle for each.",
    ),
    _executor_option(
        "--image",
        metavar="REF",
        help="With --kube: the name that the fleet's image is to have. The candidates and a few of "
        "your inputs are pushed to its repository, under tags of their own.",
    ),
    _executor_option("--base-image", metavar="REF", help=_BASE_IMAGE_HELP),
    _executor_option(
        "--namespace",
        metavar="NAME",
        help="With --kube: the namespace for the Jobs. Default: that of kubectl's context.",
    ),
    _executor_option(
        "--cpus", type=float, metavar="N", help="With --kube: the CPUs of each pod. Default: 2."
    ),
    _executor_option(
        "--memory", metavar="SIZE", help="With --kube: the memory of each pod. Default: 4g."
    ),
    _executor_option(
        "--timeout",
        type=Duration(),
        help="With --kube: how long a Job may take to start. Default: 10m.",
    ),
)
price_option = _executor_option(
    "--price",
    multiple=True,
    callback=parse_prices,
    metavar="TYPE=DOLLARS",
    help="With --kube: the hourly price of a node type. Can be repeated.",
)
trust_options = option_group(
    _model_option(
        "--trust-pickle",
        is_flag=True,
        help="Allow a pickled model, although loading it can run any code.",
    ),
    _model_option(
        "--trust-code",
        is_flag=True,
        help="Allow a Bundle that holds a processor in Python, which can run any code.",
    ),
)
describing_options = option_group(
    _model_option("--revision", help="A Hugging Face model's commit, tag or branch."),
    _model_option(
        "--file",
        metavar="NAME",
        help="The ONNX file to take from a Hugging Face repository or folder.",
    ),
    _model_option("--task", help="What the model does, such as text-classification or ner."),
    _model_option(
        "--labels",
        metavar="FILE",
        help="A file of class names, such as one on each line, or the word imagenet or coco.",
    ),
    _model_option("--input-name", metavar="NAME", help="The input or layer that takes the data."),
    _model_option(
        "--output-name", metavar="NAME", help="The output or layer that holds the scores."
    ),
    _model_option(
        "--output-kind",
        "output_kinds",
        multiple=True,
        callback=parse_output_kinds,
        metavar="NAME=KIND",
        help="How to compare an output with the float model's: classes[:AXIS], scores, values, "
        "embedding or ignore. Can be repeated.",
    ),
    _model_option(
        "--shape",
        "shapes",
        multiple=True,
        callback=parse_shapes,
        metavar="NAME=1x3x224x224",
        help="The shape to measure an input at, if the model does not fix it. Can be repeated.",
    ),
    _model_option(
        "--preprocess",
        metavar="NAME|FILE",
        help="How to preprocess inputs: imagenet, imagenet-bicubic, crop, cropwithmeansub, "
        "bilinear, a recipe such as size=224,scale=1/255, "
        "or the path of an image recipe, a preprocessor_config.json or a tokenizer.",
    ),
    _model_option(
        "--max-length",
        type=click.IntRange(4, 1 << 20),
        metavar="N",
        help="Truncate texts to N tokens.",
    ),
    _model_option(
        "--box-format",
        metavar="NAME",
        help="A detector's layout, if its outputs do not show it: yolov5, yolov8 (also YOLO11), "
        "end-to-end, ssd, detr or rt-detr.",
    ),
    _model_option(
        "--processor",
        metavar="FILE.py:CLASS",
        help="Your own class with preprocess and postprocess, for an image model in any layout.",
    ),
    trust_options,
    _model_option(
        "--weights", metavar="PATH", help="A checkpoint of your own to load into a zoo model."
    ),
    _embedding_option(
        "--pooling",
        metavar="MODE",
        help="How to pool the tokens' states: mean, cls, max, lasttoken, weightedmean or "
        "mean_sqrt_len_tokens. The default for this and the next options is in the model's files.",
    ),
    _embedding_option(
        "--normalize/--no-normalize", default=None, help="Whether each vector gets length 1."
    ),
    _embedding_option(
        "--prompt",
        metavar="NAME_OR_TEXT",
        help="The text to put before each input, or the name of one, such as query or document.",
    ),
    _embedding_option("--query-prompt", metavar="TEXT", help="The prompt that is named query."),
    _embedding_option(
        "--document-prompt", metavar="TEXT", help="The prompt that is named document."
    ),
    _embedding_option(
        "--dimensions", type=click.IntRange(1), metavar="N", help="Keep the first N dimensions."
    ),
)
no_pooling_option = _embedding_option(
    "--no-pooling", is_flag=True, help="Give each token's state, and not a text's embedding."
)
search_options = option_group(
    _search_option(
        "--split",
        metavar="NAME",
        help="The judgments in the folder's qrels/, or a split of annotated photos. Default: test "
        "or val for eval, and train for tune.",
    ),
    _search_option("--qrels", metavar="FILE", help="A file of judgments, in place of a split."),
    _search_option(
        "--candidates", metavar="RUN", help="A TREC run with each query's documents to reorder."
    ),
    _search_option(
        "--depth",
        type=click.IntRange(1),
        metavar="N",
        help="Reorder each query's best N candidates. Default: all of --candidates, or for a "
        "reranker the best 100 by BM25.",
    ),
)
model_options = option_group(
    describing_options,
    _model_option(
        "--features",
        type=int,
        metavar="N",
        help="The number of columns that a zoo estimator is fitted on. Default: 10.",
    ),
)


def named_models(models: tuple[str, ...], names: tuple[str, ...]) -> Any:
    """Pair an image's models with the values of --name, as `toolkit.build` takes them."""
    if not (parts := [part for value in names for part in value.split(",")]):
        return list(models)
    if len(parts) != len(models):
        raise click.UsageError("Give one --name for each MODEL.")
    pairs = list(zip(parts, models, strict=True))
    return {name: [model for own, model in pairs if own == name] for name in parts}


def data_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add the data options to a command, which receives `columns`, and `label_map` if wanted."""

    @option_group(
        _table_option("--text-column", metavar="NAME", help="The column that holds the texts."),
        _table_option(
            "--text-pair-column",
            metavar="NAME",
            help="The column that holds the second text of each pair.",
        ),
        _table_option("--label-column", metavar="NAME", help="The column that holds the labels."),
        _table_option(
            "--label-map",
            metavar="A=B,...",
            help="Map the data's labels to the model's classes, as in neg=NEGATIVE,pos=POSITIVE.",
        ),
        _table_option(
            "--sheet",
            metavar="NAME",
            help="The sheet of a spreadsheet, by name or number. Default: the first with data.",
        ),
        _table_option(
            "--header/--no-header",
            default=None,
            help="Whether a table's first line names its columns. Default: judged by its content.",
        ),
        _table_option(
            "--skip-bad-rows",
            is_flag=True,
            help="Report the rows that cannot be read, and go on without them.",
        ),
    )
    @wraps(function)
    def with_columns(**arguments: Any) -> Any:
        from inspect import signature

        from toolkit.data import Columns, parse_label_map

        names = ("text_column", "text_pair_column", "label_column")
        reading = {name: arguments.pop(name) for name in ("sheet", "header", "skip_bad_rows")}
        arguments["columns"] = Columns(*map(arguments.pop, names), **reading)
        label_map = arguments.pop("label_map")
        if label_map and "label_map" in signature(function).parameters:
            arguments["label_map"] = parse_label_map(label_map)
        elif label_map:
            progress.warn("--label-map is not used: only eval and tune read labels.")
        return function(**arguments)

    return with_columns
