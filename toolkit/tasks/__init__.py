"""The registry of tasks. Each task is one module, with all that is particular to its models.

docs/add-a-task.md shows how to write one.
"""

import re

from toolkit.bundle import Bundle, BundleInfo
from toolkit.errors import InputError, suggest
from toolkit.plugins import Registry
from toolkit.tasks.arrays import Arrays
from toolkit.tasks.common.task import Answer, LabelMap, Options, Prediction, SampleScores, Task

__all__ = [
    "TASKS",
    "Answer",
    "LabelMap",
    "Options",
    "Prediction",
    "SampleScores",
    "Task",
    "options_in_name",
    "task_name",
    "task_of",
    "task_type_of",
]

# A checkpoint is exported for the first task that its architecture is trained for.
_BUILT_IN = {
    "image-classification": "toolkit.tasks.image_classification:ImageClassification",
    "object-detection": "toolkit.tasks.object_detection:ObjectDetection",
    "image-segmentation": "toolkit.tasks.image_segmentation:ImageSegmentation",
    "image-feature-extraction": "toolkit.tasks.image_features:ImageFeatureExtraction",
    "reranking": "toolkit.tasks.reranking:Reranking",
    "text-classification": "toolkit.tasks.text_classification:TextClassification",
    "question-answering": "toolkit.tasks.question_answering:QuestionAnswering",
    "token-classification": "toolkit.tasks.token_classification:TokenClassification",
    "feature-extraction": "toolkit.tasks.feature_extraction:FeatureExtraction",
    "zero-shot-classification": "toolkit.tasks.zero_shot:ZeroShot",
    "re-identification": "toolkit.tasks.re_identification:ReIdentification",
    "tabular-classification": "toolkit.tasks.tabular:TabularClassification",
    "tabular-regression": "toolkit.tasks.tabular:TabularRegression",
    "automatic-speech-recognition": "toolkit.tasks.speech_recognition:SpeechRecognition",
    "text-generation": "toolkit.tasks.text_generation:TextGeneration",
    "text2text-generation": "toolkit.tasks.text2text:Text2Text",
    "translation": "toolkit.tasks.text2text:Translation",
    "summarization": "toolkit.tasks.text2text:Summarization",
}
_ALIASES = {
    "sentiment-analysis": "text-classification",
    "ner": "token-classification",
    "semantic-segmentation": "image-segmentation",
    "text-ranking": "reranking",
    "asr": "automatic-speech-recognition",
}
_TRANSLATION = re.compile(r"translation_(?P<src_lang>[a-z]+)_to_(?P<tgt_lang>[a-z]+)")

TASKS: Registry[type[Task]] = Registry(
    "task", "toolkit.tasks", _BUILT_IN, lambda own: isinstance(own, type) and issubclass(own, Task)
)


def options_in_name(name: str) -> dict[str, str]:
    """Return the options that a name such as translation_en_to_de gives to its task."""
    return found.groupdict() if (found := _TRANSLATION.fullmatch(name)) else {}


def task_name(name: str) -> str:
    """Return a task's own name for its name or an alias, or raise an InputError."""
    name = "translation" if options_in_name(name) else _ALIASES.get(name, name)
    if name not in TASKS:
        known = [*TASKS.names(), *_ALIASES]
        raise InputError(f"There is no task named {name!r}.", suggest(name, known))
    return name


def task_type_of(info: BundleInfo) -> type[Task]:
    return Arrays if info.task is None else TASKS[_ALIASES.get(info.task, info.task)]


def task_of(bundle: Bundle) -> Task:
    return task_type_of(bundle.info)(bundle)
