import numpy as np
import onnx
import pytest

import toolkit
from tests import redundant, tiny
from tests.graph.models import to_ir
from tests.inline_jobs import inline_jobs  # noqa: F401
from toolkit.compression.pruning.groups import find_groups
from toolkit.errors import InputError
from toolkit.graph.nodes import attribute, float_weights, only_consumer
from toolkit.graph.runtime import trace_shapes
from toolkit.graph.storage import load_model

TEXTS = redundant.encode(redundant.sentences(100, 7))
PHOTOS = {"photo": redundant.photos(50, 7)}


@pytest.fixture(scope="module")
def convolutional(tmp_path_factory):
    folder = tmp_path_factory.mktemp("residual")
    np.savez(folder / "inputs.npz", photo=redundant.photos(400, 1))
    model = tiny.save(redundant.scrambled(redundant.residual_net()), folder / "net.onnx")
    return model, folder / "inputs.npz"


def get_twins(twins, **options):
    calibration = twins.model.with_name("unlabelled.txt")
    return toolkit.get(twins.model, calibration=calibration, **twins.description, **options)


def error_of(got, source, inputs):
    ours, want = (tiny.bare_run(path, inputs) for path in (got.model_file, source))
    return np.linalg.norm(ours - want) / np.linalg.norm(want - want.mean(0))


def weight_shapes(path):
    return list(filter(None, map(float_weights, load_model(path).graph)))


def test_an_encoder_loses_its_twin_heads_and_neurons_and_nothing_else(twins):
    got = get_twins(twins, variant="pruned", prune=0.48)
    model = onnx.load(got.model_file)
    onnx.checker.check_model(model, full_check=True)
    heads = [attribute(n, "q_num_heads", 0) for n in to_ir(model).graph if n.op_type == "Attention"]
    assert heads == [2, 2]
    assert error_of(got, twins.model, TEXTS) < 0.05
    pruning = got.bundle.info.pruning
    assert 0.48 <= pruning.ratio <= 0.53
    assert pruning.flops_after == pytest.approx((1 - pruning.ratio) * pruning.flops_before, 1e-3)
    assert pruning.parameters_after < 0.7 * pruning.parameters_before
    assert got.model_file.stat().st_size < 0.75 * twins.model.stat().st_size


def test_channels_go_in_whole_blocks_and_the_count_is_true(convolutional):
    path, arrays = convolutional
    got = toolkit.get(path, variant="pruned", prune=0.4, calibration=arrays)
    assert error_of(got, path, PHOTOS) < 0.03

    def flops(file):
        # Every convolution gives 8x8 places.
        return sum(2 * np.prod(s) * {4: 64, 2: 1}.get(len(s), 0) for s in weight_shapes(file))

    pruning = got.bundle.info.pruning
    assert (pruning.flops_before, pruning.flops_after) == (flops(path), flops(got.model_file))
    assert 0.4 <= pruning.ratio < 0.47
    assert all(shape[0] % 8 == 0 for shape in weight_shapes(got.model_file) if len(shape) == 4)


def test_channels_that_meet_in_sums_are_one_group():
    trace_shapes(model := to_ir(redundant.residual_net()), PHOTOS)
    groups = find_groups(model)
    assert [([p.name for p in g.producers], [c.name for c in g.consumers]) for g in groups] == [
        (["c0", "c2", "c4"], ["c1", "c3", "scores"]),
        (["c1"], ["c2"]),
        (["c3"], ["c4"]),
    ]


def test_the_deepest_cut_narrows_the_residual_stream_too(convolutional):
    path, arrays = convolutional
    got = toolkit.get(path, variant="pruned", prune=0.95, calibration=arrays)
    assert weight_shapes(got.model_file)[0][0] < 16
    assert toolkit.load(got).infer(PHOTOS)["scores"].shape == (50, 10)


def test_a_whole_branch_can_go(twins):
    got = get_twins(twins, variant="pruned-int8", prune=0.8, recipe="static")
    assert sum(n.op_type == "Relu" for n in onnx.load(got.model_file).graph.node) < 2
    assert toolkit.load(got).infer(TEXTS)["logits"].shape == (100, 2)


@pytest.mark.parametrize("recipe", ["fitted", "static"])
def test_pruned_int8_is_close_and_deaf_to_neighbours_and_padding(twins, recipe):
    got = get_twins(twins, variant="pruned-int8", prune=0.45, recipe=recipe)
    assert got.variant == "pruned-int8"
    assert error_of(got, twins.model, TEXTS) < 0.1
    model, texts = toolkit.load(got), redundant.sentences(20, 8)
    alone = [model.infer(redundant.encode([text]))["logits"][0] for text in texts]
    np.testing.assert_allclose(model.infer(redundant.encode(texts))["logits"], alone, atol=1e-4)


def test_a_pruned_bundle_can_become_int8_later(twins):
    pruned = get_twins(twins, variant="pruned", prune=0.45)
    info = toolkit.get(pruned, variant="pruned-int8").bundle.info
    assert (info.variant, info.pruning) == ("pruned-int8", pruned.bundle.info.pruning)
    assert info.parent == pruned.bundle.info.parent


def test_fitting_beats_plain_rounding_on_unseen_inputs(convolutional):
    path, arrays = convolutional
    plain, fitted = (
        error_of(
            toolkit.get(path, variant="int8", calibration=arrays, recipe=recipe, target="zen3"),
            path,
            PHOTOS,
        )
        for recipe in ("plain", "fitted")
    )
    assert fitted < 0.8 * plain


def test_the_command_prints_what_went(twins, cli):
    calibration = ["--calibration", twins.model.with_name("unlabelled.txt")]
    ran = cli(
        "get", twins.model, *twins.flags, "--variant", "pruned", "--prune", 0.48, *calibration
    )
    assert "4 of 8 heads" in " ".join(ran.out.split())
    assert "not measured" in ran.out


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--variant", "pruned"], "thousands of typical texts"),
        (["--variant", "int8", "--recipe", "static"], "--calibration"),
        (["--variant", "pruned", "--prune", "40"], "below 1"),
        (["--variant", "pruned", "--prune", "nan"], "below 1"),
        (["--prune", "0.4"], "--variant pruned"),
        (["--variant", "int8", "--recipe", "fited"], "'fitted'"),
        (["--variant", "bf16", "--target", "zen3"], "no bf16"),
    ],
)
def test_bad_requests(twins, cli, options, phrase):
    cli("get", twins.model, *twins.flags, *options).refused(2, phrase)


def test_more_than_there_is_cannot_go(convolutional):
    with pytest.raises(InputError, match=r"At most \d+%"):
        toolkit.get(convolutional[0], variant="pruned", prune=0.999, calibration=convolutional[1])


def test_a_model_with_nothing_to_cut_is_named(tmp_path):
    path = tiny.save(tiny.dense(np.eye(32)), tmp_path / "linear.onnx")
    np.savez(tmp_path / "x.npz", x=np.ones((20, 32), np.float32))
    with pytest.raises(InputError, match=r"linear \(made of .*MatMul\) cannot be pruned"):
        toolkit.get(path, variant="pruned", calibration=tmp_path / "x.npz")


def test_keys_and_values_lose_their_biases_and_the_gains_after_attention_fold_away(twins):
    got = get_twins(twins, variant="int8", recipe="static")
    for node in (node for node in load_model(got.model_file).graph if node.op_type == "Attention"):
        assert [value.producer().op_type for value in node.inputs[:3]] == [
            "Add",
            "MatMul",
            "MatMul",
        ]
        assert only_consumer(node.outputs[0]).op_type == "QuantizeLinear"
    assert error_of(got, twins.model, TEXTS) < 0.05
