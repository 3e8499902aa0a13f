"""Every task's labelled metrics, on a sound model's answers and on a ruined one's."""

import numpy as np
import pytest

from toolkit.tasks import TASKS

COUNT = 200
CLASSES = [index % 20 for index in range(COUNT)]
NUMBERS = np.random.default_rng(0).normal(size=COUNT).tolist()
TEXT_CLASSES = ([[own] for own in CLASSES], [[0]] * COUNT, CLASSES)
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
    "re-identification": ([[own, 1.0] for own in CLASSES], [[0, 0.05]] * COUNT, CLASSES),
    "tabular-classification": (CLASSES, [0] * COUNT, CLASSES),
    "tabular-regression": ([own + 1e-3 for own in NUMBERS], [0.0] * COUNT, NUMBERS),
}


# Labels score a reranker only by retrieval, which has tests of its own.
@pytest.mark.parametrize("name", [name for name in TASKS if name != "reranking"])
def test_each_metric_tells_a_ruined_model_from_a_sound_one(name):
    task, (sound, ruined, labels) = TASKS[name], ANSWERS[name]
    for metric in task.metrics:
        assert task.score(sound, labels)[metric].points > 99
        assert task.score(ruined, labels)[metric].points < 6
