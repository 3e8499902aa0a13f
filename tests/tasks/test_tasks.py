import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import toolkit
from tests import tiny
from toolkit.data import Columns
from toolkit.errors import InputError
from toolkit.processors.image_configs import settings_from_config
from toolkit.processors.image_transforms import preset, transform
from toolkit.tasks import task_of
from toolkit.tasks.text_classification import TextClassification

COMMON = {"resample": 3, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@pytest.mark.parametrize(
    ("config", "resize", "crop"),
    [
        ({"size": 224, "crop_pct": 0.875}, 256, (224, 224)),
        ({"size": {"shortest_edge": 384}, "crop_pct": 0.875}, (384, 384), None),
        ({"size": {"height": 32, "width": 48}}, (32, 48), None),
        (
            {"size": {"shortest_edge": 256}, "do_center_crop": True, "crop_size": 200},
            256,
            (200, 200),
        ),
    ],
)
def test_hugging_face_recipes(config, resize, crop):
    recipe = settings_from_config(COMMON | config, "here")
    assert (recipe.resize, recipe.crop, recipe.resample) == (resize, crop, "bicubic")


def test_an_incomplete_recipe_names_what_it_lacks():
    with pytest.raises(InputError, match="it has no 'image_mean'"):
        settings_from_config({"size": 224, "resample": 2}, "here")


@pytest.mark.parametrize("size", [(1, 60_000), (500, 375), (7, 7)])
def test_any_photo_comes_out_at_the_models_size(size):
    pixels = transform(preset("imagenet", (224, 224)), Image.new("RGB", size, (255, 0, 0)))
    assert pixels.shape == (224, 224, 3)
    assert pixels[100, 100] == pytest.approx([0.515 / 0.229, -0.456 / 0.224, -0.406 / 0.225])


def test_a_channels_last_model_gets_its_layout(colours, tmp_path):
    nodes = [tiny.node("ReduceMean", ["x"], ["y"], axes=[1, 2], keepdims=0)]
    model = tiny.build(nodes, {"x": ["n", 16, 16, 3]}, {"y": ["n", 3]}, {})
    path = tiny.save(model, tmp_path / "last.onnx")
    assert toolkit.evaluate(path, colours.data, **colours.description).rows[0].value == 90


@pytest.mark.parametrize("may_pad", [True, False])
def test_text_batches_are_grouped_by_length_and_cover_every_row(text_bundle, may_pad):
    texts = tuple(" ".join(["good"] * (1 + 7 * row % 10)) for row in range(1999))
    encoder, lengths, padding = task_of(text_bundle).processor.encoder, {}, 0
    for rows, inputs in encoder.batches(encoder.rows(texts)[0], 8, 640, may_pad):
        lengths |= dict(zip(rows, inputs["attention_mask"].sum(axis=1), strict=True))
        padding += (inputs["input_ids"] == 0).sum()
    assert [lengths[row] for row in range(1999)] == [len(text.split()) + 2 for text in texts]
    assert padding <= 200 * may_pad


@settings(deadline=None, max_examples=200)
@given(st.integers(0, 12), st.integers(0, 12), st.integers(4, 20), st.booleans())
def test_texts_are_cut_as_the_tokenizer_would(text_bundle, first, second, limit, is_pair):
    texts, pairs = ["good " * first], ["bad " * second] if is_pair else None
    reference = tiny.tokenizer()
    reference.enable_truncation(limit)
    want = reference.encode(*texts, *(pairs or ()))
    (row,), cut = task_of(text_bundle).processor.encoder.rows(texts, pairs, limit)
    assert (row.ids, bool(cut)) == (want.ids, first + (second + 1) * is_pair + 2 > limit)


def test_sentences_are_told_from_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good").mkdir()
    (tmp_path / "my rows.txt").write_text("one\ntwo\n")
    arguments = ["fine", "my rows.txt", "see notes.txt", "x" * 5000]
    feed = TextClassification.processor_type.from_arguments(arguments, Columns())
    found = tuple(text for chunk in feed.chunks for text in chunk.inputs)
    assert found == ("fine", "one", "two", "see notes.txt", "x" * 5000)
    for path in ("missing.tsv", "missing/rows.jsonl", "good/", "good"):
        with pytest.raises(InputError, match=path.strip("/")):
            TextClassification.processor_type.from_arguments([path], Columns())


@pytest.mark.parametrize(
    ("scores", "shown"), [((0.75, 0.25), ["75.0%", "25.0%"]), ((7.4, 0.72), ["7.40", "0.72"])]
)
def test_scores_are_percentages_only_if_all_can_be_probabilities(scores, shown):
    prediction = {"top": [{"label": "a", "score": score} for score in scores]}
    assert [line.split()[0] for line in TextClassification.describe(prediction)] == shown
