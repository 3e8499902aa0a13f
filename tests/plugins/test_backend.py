"""The plug-in that docs/add-a-backend.md shows, used through the real commands."""

import numpy as np
import pytest

import toolkit
from tests.plugins.installing import files_on_page, installed, isolate
from toolkit.backends import BACKENDS, default_backend
from toolkit.bundle import seal
from toolkit.errors import SystemFault, Unsupported

FILES = files_on_page("add-a-backend.md")
MODULE = "toolkit_reference.py"


def edited(old, new):
    assert old in FILES[MODULE]
    return FILES | {MODULE: FILES[MODULE].replace(old, new)}


@pytest.fixture
def plugin(tmp_path, home):
    """The plug-in, with an environment of its own in which it is not installed."""
    with installed(FILES, tmp_path / "site"):
        assert isolate(BACKENDS["reference"].build).folder
        yield


def test_run_gives_the_answers_of_onnxruntime(plugin, cli, colour_bundle, colours):
    def answers(backend):
        ran = cli("run", colour_bundle.path, colours.data, "--backend", backend, "--json")
        return [best for row in ran.json["predictions"] for best in row["top"]]

    ours, theirs = answers("reference"), answers("onnxruntime")
    assert len(ours) == 20 * 3
    assert ours == [pytest.approx(best, abs=1e-5) for best in theirs]


def test_bench_and_eval_run_it_in_its_own_environment(plugin, cli, colour_bundle, colours):
    given = (colour_bundle.path, "--variant", "float", "--json", "--backend")
    (timed,) = cli("bench", *given, "reference", "--duration", "50ms").json["rows"]
    assert timed["backend"] == "reference" and timed["throughput"] > 0
    theirs, ours = cli("eval", *given, "onnxruntime,reference", "--data", colours.data).json["rows"]
    assert ours["backend"] == "reference"
    assert ours["metrics"] == theirs["metrics"]


def test_load_and_setup_find_it(plugin, colour_bundle):
    photo = {"photo": np.random.default_rng(0).random((2, 3, 16, 16), np.float32)}
    with toolkit.load(colour_bundle.path, backend="reference") as model:
        want = toolkit.load(colour_bundle.path).infer(photo)["scores"]
        np.testing.assert_allclose(model.infer(photo)["scores"], want, atol=1e-5)
    build = toolkit.setup("reference").builds[-1]
    assert (build.name, build.proven) == ("reference", ("reference",))


def test_a_model_that_was_tuned_for_it_uses_it(plugin):
    assert default_backend("onnx", ["float"], tuned="reference").name == "reference"


def test_it_is_the_default_for_a_format_of_its_own(tmp_path, home, colour_bundle):
    colour_bundle.copy_files(tmp_path / "bundle")
    bundle = seal(tmp_path / "bundle", colour_bundle.info.model_copy(update={"format": "own"}))
    with installed(edited('format="onnx"', 'format="own"'), tmp_path / "site"):
        assert toolkit.load(bundle.path).backend == "reference"
        build = toolkit.setup("reference").builds[-1]
        assert (build.status, build.proven) == ("present", ())


def test_no_image_is_made_for_it(plugin, colour_bundle):
    with pytest.raises(Unsupported, match=r"toolkit-reference.*do not work in a container"):
        toolkit.dockerfile(colour_bundle.path, backend="reference")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("from importlib", "from missing", "No module named 'missing'"),
        ('"pruned"', '"int3"', "variant named 'int3'"),
        ('("onnx>=1.18",)', '("onnx>=1.18")', "must be a tuple"),
    ],
)
def test_a_broken_one_does_not_stop_the_others(tmp_path, colour_bundle, caplog, old, new, cause):
    with installed(edited(old, new), tmp_path):
        with pytest.raises(SystemFault, match=f"package toolkit-reference.*{cause}"):
            toolkit.load(colour_bundle.path, backend="reference")
        assert toolkit.load(colour_bundle.path).backend == "onnxruntime"
        assert "numpy" in [build.name for build in toolkit.setup(dry_run=True).builds]


def test_one_that_gives_wrong_answers_is_refused(tmp_path, home):
    with installed(edited("outputs))", "[2 * output for output in outputs]))"), tmp_path / "site"):
        assert "answer was wrong" in toolkit.setup("reference").builds[-1].error
