"""Every task's labelled metrics, on a sound model's answers and on a ruined one's."""

import numpy as np
import pytest

from toolkit.data.images.annotations import Box
from toolkit.tasks import TASKS
from toolkit.tasks.common.embeddings import pack

COUNT = 200
CLASSES = [index % 20 for index in range(COUNT)]
NUMBERS = np.random.default_rng(0).normal(size=COUNT).tolist()
TEXT_CLASSES = ([[own] for own in CLASSES], [[0]] * COUNT, CLASSES)
TEXTS = [f"The mill {own}." for own in CLASSES]
# For each task: sound answers, the answers of a model that always says the same, and the labels.
ANSWERS = {
    "image-classification": (
        [[(own + rank) % 20 for rank in range(5)] for own in CLASSES],
        [[0, 90, 91, 92, 93]] * COUNT,
        CLASSES,
    ),
    "text-classification": TEXT_CLASSES,
    "zero-shot-classification": TEXT_CLASSES,
    "question-answering": (
        [[f"The mill {own}."] for own in CLASSES],
        [[""]] * COUNT,
        [[f"mill {own}"] for own in CLASSES],
    ),
    "token-classification": (
        [[[own, own + 1, "PER"]] for own in CLASSES],
        [[]] * COUNT,
        [[[own, own + 1, "PER"]] for own in CLASSES],
    ),
    "feature-extraction": ([[own / 9, ""] for own in NUMBERS], [[1.0, ""]] * COUNT, NUMBERS),
    "image-feature-extraction": (
        [pack(np.eye(20)[own]) for own in CLASSES],
        [pack(np.ones(20))] * COUNT,
        CLASSES,
    ),
    "object-detection": (
        [[0.5, [[own, 0, own + 9, 9, 0.9, own]]] for own in CLASSES],
        [[0.5, [[0, 0, 9, 9, 0.9, 0]]]] * COUNT,
        [[[*Box(own, 0, own + 9, 9, own)]] for own in CLASSES],
    ),
    **dict.fromkeys(
        ("text2text-generation", "translation", "summarization"), (TEXTS, ["zz"] * COUNT, TEXTS)
    ),
    "re-identification": ([[own, 1.0] for own in CLASSES], [[0, 0.05]] * COUNT, CLASSES),
    "tabular-classification": (CLASSES, [0] * COUNT, CLASSES),
    "tabular-regression": ([own + 1e-3 for own in NUMBERS], [0.0] * COUNT, NUMBERS),
}
# These are scored by retrieval, by files of masks, or by a metric in which lower is better.
TESTED_ELSEWHERE = {
    "reranking",
    "image-segmentation",
    "text-generation",
    "automatic-speech-recognition",
}


@pytest.mark.parametrize("name", sorted(TASKS.keys() - TESTED_ELSEWHERE))
def test_each_metric_tells_a_ruined_model_from_a_sound_one(name):
    task, (sound, ruined, labels) = TASKS[name], ANSWERS[name]
    for metric in task.metrics:
        assert task.score(sound, labels)[metric].points > 99
        assert task.score(ruined, labels)[metric].points < 6
