"""One file for each task: how its data is read, prepared, decoded and scored."""

from toolkit.bundle import Bundle
from toolkit.errors import InputError, suggest
from toolkit.tasks.arrays import Arrays
from toolkit.tasks.base import Task
from toolkit.tasks.feature_extraction import FeatureExtraction
from toolkit.tasks.image_classification import ImageClassification
from toolkit.tasks.question_answering import QuestionAnswering
from toolkit.tasks.re_identification import ReIdentification
from toolkit.tasks.tabular import TabularClassification, TabularRegression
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
        ReIdentification,
        TabularClassification,
        TabularRegression,
    )
}
_ALIASES = {"sentiment-analysis": TextClassification.name, "ner": TokenClassification.name}


def task_name(name: str) -> str:
    name = _ALIASES.get(name, name)
    if name not in TASKS:
        raise InputError(f"There is no task named {name!r}.", suggest(name, [*TASKS, *_ALIASES]))
    return name


def task_of(bundle: Bundle) -> Task:
    name = bundle.info.task
    return (Arrays if name is None else TASKS[task_name(name)])(bundle)
