"""An early exit from the real DistilBERT, whose graph is cut as its exporter wrote it."""

import numpy as np
import pytest

import toolkit
from tests.inline_jobs import inline_jobs  # noqa: F401
from toolkit.bundle.cascade import Stage
from toolkit.compression.calibration.samples import calibration_of
from toolkit.data import read_texts
from toolkit.models.recipes import apply_steps
from toolkit.models.steps.cascade import Cascade, MakeStage
from toolkit.models.steps.step import StepContext
from toolkit.models.steps.training_data import TrainingData

pytestmark = pytest.mark.real

GERMAN = ["Der Zug nach Hamburg fährt heute von Gleis sieben ab.", "Wie spät ist es eigentlich?"]


def test_distilbert_answers_easy_reviews_from_its_first_layers(shared, monkeypatch):
    # Without the variations, the amount of work does not depend on the machine's speed.
    monkeypatch.setattr("toolkit.compression.distillation.training_set._MAX_ROWS_EACH", 1)
    int8 = toolkit.get("distilbert-sst2", variant="int8").bundle
    examples = read_texts(shared / "data/sst2/train.tsv").sample(1500)
    training = TrainingData(examples, int8, seconds=3600)
    context = StepContext(int8, (toolkit.detect(),), calibration_of(examples, int8), training)
    made = apply_steps(int8, [MakeStage("exit", 0.6, 3600)], context)
    stage = Stage(name="exit", kind="exit", threshold=0.98, max_novelty=0.5)
    cascade = apply_steps(int8, [Cascade(((stage, made),))], context)

    texts = list(read_texts(shared / "data/sst2/dev.tsv").sample(200).inputs)
    with toolkit.pipeline(model=cascade.path) as ours, toolkit.pipeline(model=int8.path) as whole:
        pairs = list(zip(ours(texts), whole(texts), strict=True))
        assert {own["stage"] for own in ours(GERMAN)} == {"model"}
    early = [a["label"] == b["label"] for a, b in pairs if a["stage"] == "exit"]
    assert len(early) > 30
    assert np.mean(early) > 0.9
    late = [(a["score"], b["score"]) for a, b in pairs if a["stage"] == "model"]
    assert np.abs(np.subtract(*zip(*late, strict=True))).max() < 0.01
