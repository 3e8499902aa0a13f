"""Students and recovery, trained in the torch build on tiny models."""

import numpy as np
import pytest

import toolkit
from tests import redundant, tiny, topics
from tests.inline_jobs import inline_jobs  # noqa: F401
from toolkit.backends.checks.parity import read_cases
from toolkit.compression.distillation.augmentation import TextAugmenter
from toolkit.compression.distillation.training_set import IS_ORIGINAL
from toolkit.errors import InputError
from toolkit.models.recipes import apply_steps
from toolkit.models.steps.cascade import MakeStage

TEXTS = topics.texts(200, seed=9)


def test_few_texts_are_augmented_and_the_teacher_labels_them_all(topic_project, topic_bundle):
    cases = read_cases(topics.context_for(topic_bundle).training.labelled())
    is_original = np.concatenate([case.outputs[IS_ORIGINAL] for case in cases])
    assert (is_original.sum(), len(is_original)) == (1200, 12 * 1200)
    for case in cases:
        expected = tiny.bare_run(topic_project.model, case.inputs)
        assert case.outputs["logits"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "texts", [["one two three four five six", "a b c"], ["很好" * 20, "坏" * 30]]
)
def test_variations_are_made_of_the_users_own_words_or_characters(texts):
    augmenter = TextAugmenter(texts)
    found = {augmenter.vary(texts[0]) for _ in range(50)}
    assert len(found) > 25
    assert set("".join(found)) == set("".join(texts))


def test_too_little_data_is_named(topic_bundle, tmp_path):
    (few := tmp_path / "few.txt").write_text("\n".join(TEXTS * 5))
    with pytest.raises(InputError, match="too little data to train on: 200 different samples"):
        toolkit.get(topic_bundle.path, variant="distilled", calibration=few)


def test_data_of_one_class_teaches_nothing(topic_bundle):
    context = topics.context_for(topic_bundle, topics.texts(600, seed=3, topics=(1,)))
    with pytest.raises(InputError, match="one class"):
        apply_steps(topic_bundle, [MakeStage("exit", 0.5, 3600)], context)


def test_only_a_text_classifier_has_a_student(colours):
    with pytest.raises(InputError, match="it reads no texts"):
        toolkit.get(
            colours.model, variant="distilled", calibration=colours.data, **colours.description
        )


@pytest.mark.usefixtures("in_torch")
@pytest.mark.parametrize("family", ["recurrent", "pooled"])
def test_a_student_answers_as_the_source_does_whatever_the_padding(
    topic_project, topic_bundle, family
):
    options = {"calibration": topic_project.model.with_name("unlabelled.txt"), "student": family}
    with topics.with_few_variations():
        student = toolkit.get(topic_bundle.path, variant="distilled", **options)
    inputs = topics.encode(TEXTS)
    ours, theirs = (tiny.bare_run(own, inputs) for own in (student.model_file, topic_project.model))
    assert np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1)) > 0.95
    assert tiny.relative_error(ours, theirs) < 0.15
    alone = [tiny.bare_run(student.model_file, topics.encode([text])) for text in TEXTS[:20]]
    assert ours[:20] == pytest.approx(np.concatenate(alone), abs=1e-4)
    with toolkit.load(student.path, backend="openvino") as model:
        assert model.infer(inputs)["logits"] == pytest.approx(ours, abs=1e-3)


@pytest.mark.usefixtures("in_torch")
def test_recovery_brings_a_pruned_transformer_nearer_to_its_source(twins):
    options = {"calibration": twins.model.with_name("unlabelled.txt"), **twins.description}
    pruned, recovered = (
        toolkit.get(twins.model, variant="pruned", prune=0.7, recover=seconds, **options)
        for seconds in (None, 3600)
    )
    inputs = redundant.encode(redundant.sentences(300, seed=11))
    source = tiny.bare_run(twins.model, inputs)
    before, after = (
        tiny.relative_error(tiny.bare_run(own.model_file, inputs), source)
        for own in (pruned, recovered)
    )
    assert after < 0.95 * before
    assert [step["step"] for step in recovered.bundle.info.recipe] == ["prune", "recover"]
    assert recovered.bundle.info.pruning == pruned.bundle.info.pruning


TRAINED_OUTPUT = """
import sys
import numpy as np
sys.path.append(sys.argv[1])
from pathlib import Path
from toolkit.compression.distillation.torch_graph import TorchGraph
from toolkit.graph.storage import load_model
graph = TorchGraph(load_model(Path(sys.argv[2])))
(output,) = graph(dict(np.load(sys.argv[3]))).values()
output.square().sum().backward()
assert all(weights.grad.abs().sum() > 0 for weights in graph.weights.values())
np.save(sys.argv[4], output.detach().numpy())
"""


def test_torch_computes_a_convolutional_graph_as_onnx_runtime_does(in_torch, tmp_path):
    from toolkit.graph.optimizations.folding import load_simplified
    from toolkit.graph.storage import save_model

    source = tiny.save(tiny.colour_net(), tmp_path / "source.onnx")
    save_model(load_simplified(source), folded := tmp_path / "folded.onnx")
    inputs = {"photo": np.random.default_rng(0).normal(size=(3, 3, 16, 16)).astype(np.float32)}
    np.savez(tmp_path / "in.npz", **inputs)
    package = toolkit.__path__[0].removesuffix("toolkit")
    in_torch(TRAINED_OUTPUT, package, folded, tmp_path / "in.npz", tmp_path / "out.npy")
    assert np.load(tmp_path / "out.npy") == pytest.approx(tiny.bare_run(source, inputs), abs=1e-4)
