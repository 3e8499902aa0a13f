"""One file for each task: how its data is read, prepared, decoded and scored."""

from toolkit.bundle import Bundle
from toolkit.errors import InputError, suggest
from toolkit.tasks.base import Task
from toolkit.tasks.feature_extraction import FeatureExtraction
from toolkit.tasks.image_classification import ImageClassification
from toolkit.tasks.question_answering import QuestionAnswering
from toolkit.tasks.text_classification import TextClassification
from toolkit.tasks.token_classification import TokenClassification
from toolkit.tasks.zero_shot import ZeroShot

__all__ = ["TASKS", "Task", "task_name", "task_of"]

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (
        ImageClassification,
        TextClassification,
        QuestionAnswering,
        TokenClassification,
        FeatureExtraction,
        ZeroShot,
    )
}
_ALIASES = {"sentiment-analysis": TextClassification.name, "ner": TokenClassification.name}


def task_name(name: str) -> str:
    name = _ALIASES.get(name, name)
    if name not in TASKS:
        raise InputError(f"There is no task named {name!r}.", suggest(name, [*TASKS, *_ALIASES]))
    return name


def task_of(bundle: Bundle) -> Task:
    if bundle.info.task is None:
        raise InputError(
            f"It is not known how to prepare data for {bundle.info.name}.",
            "Give --task and --preprocess (and --labels for the names of its classes).",
        )
    return TASKS[task_name(bundle.info.task)](bundle)
