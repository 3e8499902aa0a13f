"""Each kind of output, on answers that are ruined in a known way and on sound ones."""

import numpy as np
import pytest
from sklearn.metrics import r2_score

from tests.published import normal
from toolkit.agreement.comparison import compare, worst
from toolkit.agreement.kinds import Observed, infer_kinds
from toolkit.agreement.recording import Recording
from toolkit.agreement.summaries import summarize
from toolkit.bundle import OutputKind, TensorSpec


def kinds_of(values, given=None, name="y"):
    spec = TensorSpec(name=name, dtype=str(values.dtype), shape=("n", *values.shape[1:]))
    known = [OutputKind.given(name, given)] if given else []
    return tuple(infer_kinds(Observed(spec, [row[None] for row in values]), known))


def compared(found, right, given=None):
    kinds = kinds_of(right, given)

    def recording(values):
        by_sample = [summarize(row[None], kinds, True) for row in values]
        return Recording([], kinds, [list(own) for own in zip(*by_sample, strict=True)])

    return compare(recording(found), recording(right))


def agreement(found, right, given=None):
    return worst(compared(found, right, given)).points


def noisy(values, size):
    return values + size * normal(*values.shape, seed=99)


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def mask_logits():
    """Two classes, of which the second is a thin line."""
    line = np.full((20, 48, 48), -4, np.float32)
    for index, image in enumerate(line):
        image[2 * index] = 4
    line = noisy(line, 0.3)
    return np.stack([-line, line], axis=1)


def detections():
    boxes = 300 + 60 * normal(30, 400, 4)
    return np.concatenate([boxes, sigmoid(4 * normal(30, 400, 1) - 9)], axis=2)


def picture():
    shade = normal(10, 1, 8, 8).repeat(4, axis=2).repeat(4, axis=3)
    return shade + 0.2 * normal(10, 3, 32, 32)


def test_classes_count_the_positions_with_the_same_class():
    right = normal(500, 10)
    found = noisy(right, 0.1)
    same = 100 * np.mean(found.argmax(1) == right.argmax(1))
    assert 80 < same < 100
    assert agreement(found, right, "classes") == pytest.approx(same)
    assert agreement(right[::-1], right, "classes") < 20


def test_a_rare_class_that_vanishes_shows():
    right = mask_logits()
    without = np.stack([np.abs(right[:, 0]), -np.abs(right[:, 1])], axis=1)
    assert (without.argmax(1) == right.argmax(1)).mean() > 0.97
    assert agreement(without, right) < 5
    assert agreement(noisy(right, 0.2), right) == 100


def test_classes_that_are_never_seen_do_not_set_the_snr():
    logits = 4 * normal(40, 8, 200) - 30 * (np.arange(200) >= 20)
    right, found = (np.exp(own) for own in (logits, noisy(logits, 0.02)))
    right, found = (own / own.sum(axis=2, keepdims=True) for own in (right, found))
    found[..., 20:] += 1e-4
    (output,) = compared(found, right, "classes:2")
    expected = 10 * np.log10(right.var() / np.mean((found - right) ** 2))
    assert output.snr_db == pytest.approx(expected, abs=1)


def test_scores_that_find_nothing_score_zero_beside_perfect_boxes():
    right = detections()
    blind = right * np.float32([1, 1, 1, 1, 0.001])
    assert [own.agreement for own in compared(blind, right)] == [100, 0]
    assert agreement(right * np.float32(1.001), right) > 99


def test_scores_that_find_too_much_fail_too():
    right = detections()[..., 4:]
    assert agreement(np.full_like(right, 0.9), right, "scores") < 5


def test_there_is_no_verdict_on_scores_where_the_baseline_finds_nothing():
    right = sigmoid(normal(20, 100, 1) - 12)
    (output,) = compared(right[::-1], right, "scores")
    assert output.is_within(1) is None
    assert "--output-kind y=values" in output.undecided()


def test_values_are_r_squared_with_their_snr():
    right = normal(400, 1)
    found = noisy(right, 0.1)
    (output,) = compared(found, right, "values")
    assert output.agreement == pytest.approx(100 * r2_score(right, found), abs=0.01)
    assert output.snr_db == pytest.approx(20, abs=0.5)


def test_a_small_channel_of_values_is_not_hidden_by_a_large_one():
    right = normal(200, 2) * np.float32([1000, 0.01])
    assert agreement(right * np.float32([1, 0]), right, "values") < 5
    assert agreement(right * np.float32(1.01), right, "values") > 99.9


def test_an_image_with_a_little_noise_is_no_false_alarm():
    right = picture()
    assert agreement(noisy(right, 0.005), right) > 99.99


def test_embeddings_need_the_same_neighbours_as_well_as_the_cosine():
    right = 30 + normal(200, 64)
    assert agreement(noisy(right, 0.02), right, "embedding") > 99.9
    mixed = right[np.random.default_rng(0).permutation(200)]
    assert agreement(mixed, right, "embedding") < 20
    assert agreement(-normal(200, 64), normal(200, 64), "embedding") == 0


@pytest.mark.parametrize("kind", ["classes", "scores", "values", "embedding"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 0])
def test_every_kind_fails_an_output_with_no_information(kind, bad):
    right = sigmoid(4 * normal(100, 40) - 6)
    assert agreement(right, right, kind) == 100
    assert agreement(np.full_like(right, bad), right, kind) < 10


def test_scores_of_which_one_is_always_high_are_not_objectness_and_classes():
    notes = sigmoid(5 * normal(20, 200, 88) - 9)
    spec = TensorSpec(name="y", dtype="float32", shape=("n", 200, 88))
    known = [OutputKind(output="y", kind="values", activation="sigmoid")]
    (kind,) = infer_kinds(Observed(spec, [row[None] for row in notes]), known)
    assert (kind.kind, kind.channels) == ("scores", None)


@pytest.mark.parametrize(
    ("values", "name", "expected"),
    [
        (mask_logits(), "y", [("classes:1", None)]),
        (mask_logits().transpose(0, 2, 3, 1), "y", [("classes:3", None)]),
        (detections(), "y", [("values", (0, 4)), ("scores", (4, 5))]),
        (detections().transpose(0, 2, 1), "y", [("values", (0, 4)), ("scores", (4, 5))]),
        (picture(), "y", [("values", None)]),
        (normal(50, 10), "logits", [("classes:1", None)]),
        (normal(50, 1), "logits", [("values", None)]),
        (normal(50, 384), "y", [("embedding", None)]),
    ],
)
def test_kinds_are_read_from_the_answers(values, name, expected):
    assert [(str(own), own.channels) for own in kinds_of(values, name=name)] == expected
