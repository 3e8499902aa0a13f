"""The flags that set a task's options."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import click

from toolkit.cli.help import SectionOption
from toolkit.cli.options import Decorator, option_group
from toolkit.cli.parameter_types import parse_task_options

_task_option = partial(click.option, cls=SectionOption, heading="Task options")

_TASK_OPTIONS = {
    "candidate_labels": _task_option(
        "--candidate-labels",
        metavar="A,B,...",
        help="For zero-shot classification: the labels to choose among.",
    ),
    "hypothesis_template": _task_option(
        "--hypothesis-template",
        metavar="TEXT",
        help="For zero-shot classification: the sentence that each label is put into. Default: "
        "'This example is {}.'",
    ),
    "multi_label": _task_option(
        "--multi-label",
        is_flag=True,
        default=None,
        help="For zero-shot classification: score each label independently.",
    ),
    "threshold": _task_option(
        "--threshold",
        type=click.FloatRange(0, 1),
        metavar="SCORE",
        help="For detection: the score that a box must exceed. Default: 0.25 for YOLO and 0.5 for "
        "others, but near 0 for mAP.",
    ),
    "iou": _task_option(
        "--iou",
        type=click.FloatRange(0, 1),
        metavar="OVERLAP",
        help="For detection: the IoU above which a box suppresses a weaker one. Default: 0.7 for "
        "YOLOv8, 0.45 for YOLOv5 and SSD, and none for the others.",
    ),
    "ignore_index": _task_option(
        "--ignore-index",
        type=int,
        metavar="N",
        help="For segmentation: the value of the pixels in the data's masks that are not scored. "
        "Default: 255.",
    ),
    "language": _task_option(
        "--language",
        metavar="CODE",
        help="For speech: the language that is spoken, such as en. Default: detect it.",
    ),
    "max_new_tokens": _task_option(
        "--max-new-tokens",
        type=click.IntRange(1),
        metavar="N",
        help="For generation: the most tokens that an answer may have. Default: 256.",
    ),
    "top_k": _task_option(
        "--top-k",
        type=click.IntRange(1),
        metavar="N",
        help="How many classes, answers or documents to show. Default: 5 classes, 1 answer, "
        "or every document.",
    ),
    "aggregation_strategy": _task_option(
        "--aggregation-strategy",
        metavar="NAME",
        help="For token classification: how to group tokens into entities. One of none, simple, "
        "first (the default), average and max.",
    ),
    "query": _task_option(
        "--query",
        metavar="TEXT",
        help="For reranking: the query. Each input is then a document, and the best come first.",
    ),
    "temperature": _task_option(
        "--temperature",
        type=float,
        metavar="T",
        help="For generation: sample tokens at this temperature. Default: take the likeliest.",
    ),
    "top_p": _task_option(
        "--top-p",
        type=float,
        metavar="SHARE",
        help="For generation: sample among the likeliest tokens that have this probability in all.",
    ),
    "stop": _task_option(
        "--stop",
        multiple=True,
        metavar="TEXT",
        help="For generation: end an answer before this text. Can be repeated.",
    ),
    "seed": _task_option(
        "--seed", type=int, metavar="N", help="For generation: make the sampling repeatable."
    ),
}


_any_task_option = _task_option(
    "--task-option",
    multiple=True,
    callback=parse_task_options,
    metavar="NAME=VALUE",
    help="Set any option of the model's task, such as stride=64. Write a list as JSON. Can "
    "be repeated.",
)


def task_flags(*, shaping: bool) -> Decorator:
    """Add the task options to a command, which receives them as one `task_options` dict.

    `shaping` includes the options that only change the form of a prediction, such as --top-k.
    """
    names = list(_TASK_OPTIONS)[: None if shaping else list(_TASK_OPTIONS).index("top_k")]

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @option_group(*(_TASK_OPTIONS[name] for name in names), _any_task_option)
        @wraps(function)
        def with_task_options(**arguments: Any) -> Any:
            flags = {name: arguments.pop(name) for name in names}
            given = {name: value for name, value in flags.items() if value not in (None, ())}
            others = arguments.pop("task_option")
            return function(**arguments, task_options=others | given)

        return with_task_options

    return decorate
