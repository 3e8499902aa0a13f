"""A user's ONNX file in each text task, against what bare ONNX Runtime makes of it."""

import numpy as np
import pytest

import toolkit
from tests import tiny
from toolkit.errors import InputError
from toolkit.tasks.common.entities import spans_in

TEXT = "the film was warm and funny"
INPUTS = tiny.tokens(tiny.tokenizer().encode(TEXT).ids)


@pytest.fixture
def with_head(words, tmp_path):
    """The tiny encoder with other outputs, and the options that describe it."""

    def make(nodes, outputs, **weights):
        model, extra = tiny.text_net(), tiny.build(nodes, {}, outputs, weights).graph
        del model.graph.output[:]
        for part in ("node", "output", "initializer"):
            getattr(model.graph, part).extend(getattr(extra, part))
        path = tiny.save(model, tmp_path / "own.onnx")
        return {"model": path, "preprocess": words.description["preprocess"]}

    return make


def test_features_are_pooled_by_their_mean(with_head):
    own = with_head([], {"tokens": ["batch", "length", 32]})
    found = toolkit.pipeline("feature-extraction", **own)([TEXT, "good"], pooling=True)[0]
    np.testing.assert_allclose(found, tiny.bare_run(own["model"], INPUTS)[0].mean(0), atol=1e-5)


def test_tags_without_names_are_numbered(with_head):
    nodes = [tiny.node("MatMul", ["tokens", "head"], ["tags"])]
    own = with_head(nodes, {"tags": ["batch", "length", 2]})
    want = tiny.bare_run(own["model"], INPUTS)[0, 1:-1].argmax(1)
    assert [int(tag["entity"]) for tag in toolkit.pipeline("ner", **own)(TEXT)] == want.tolist()


def test_an_answers_ends_are_found_by_their_names(with_head):
    table = np.eye(len(tiny.VOCABULARY))
    nodes = [tiny.node("Gather", [f"{end}s", "input_ids"], [end]) for end in ("end", "start")]
    outputs = {end: ["batch", "length"] for end in ("end", "start")}
    places = {word: 9 * table[tiny.VOCABULARY.index(word)] for word in ("warm", "funny")}
    own = with_head(nodes, outputs, starts=places["warm"], ends=places["funny"])
    answer = toolkit.pipeline("question-answering", **own)
    found = answer(question="good", context="the dull film " * 400 + TEXT + " and bad")
    assert (found["answer"], found["start"]) == ("warm and funny", 5613)
    with pytest.raises(InputError, match="empty context"):
        answer(question="good", context="")


@pytest.mark.parametrize("task", ["ner", "question-answering", "feature-extraction"])
def test_a_classifier_is_refused_for_another_task(words, task):
    with pytest.raises(InputError, match="The output logits of words is not"):
        toolkit.pipeline(task, words.model, **words.description)


@pytest.mark.parametrize("tags", ["I-A I-A B-A O I-B", "B-A I-A B-A O B-B", "B-A E-A S-A O U-B"])
def test_every_scheme_of_tags_gives_the_same_entities(tags):
    assert spans_in(tags.split()) == [[0, 2, "A"], [2, 3, "A"], [4, 5, "B"]]
