"""A user's own GGUF file, and the importance matrix, on llama.cpp."""

import shutil

import pytest
from tokenizers import Tokenizer

import toolkit
from tests.reference import checkpoint_of
from toolkit.errors import InputError
from toolkit.tasks import task_of

pytestmark = pytest.mark.real

TEXT = "In 2024, 1234567 people didn't pay  3.50 €.\n\n\tWhy?<|im_end|>"


@pytest.fixture(scope="module")
def source():
    return toolkit.get("smollm2-135m", format="gguf").bundle


@pytest.fixture(scope="module")
def texts(shared):
    return shared / "data/wikitext"


def test_a_gguf_file_is_a_model_with_its_own_tokenizer_and_template(cli, tmp_path, texts):
    made = toolkit.get("smollm2-135m", variant="int4", format="gguf").bundle
    shutil.copyfile(made.model_path / "model.gguf", file := tmp_path / "My Model.GGUF")
    own = toolkit.get(file).bundle
    assert (own.info.variant, own.info.max_length) == ("int4", 8192)
    assert own.info.quantization.recipe.startswith("IQ4_NL")
    original = Tokenizer.from_file(str(checkpoint_of("smollm2-135m") / "tokenizer.json"))
    assert task_of(own).processor.ids_of(TEXT) == original.encode(TEXT).ids
    asked = "Name a colour.", "--max-new-tokens", "8"
    assert cli("run", tmp_path, *asked).out == cli("run", made.path, *asked).out != ""

    # An importance matrix is made from other text than is scored.
    (sample := tmp_path / "sample.txt").write_text((texts / "valid.txt").read_text()[:8000])
    weighted = toolkit.get("smollm2-135m", variant="int4", format="gguf", calibration=sample).bundle
    plain, better = (
        toolkit.evaluate(model, texts / "test.txt", baseline="smollm2-135m", limit=2).rows[0]
        for model in (file, weighted.path)
    )
    assert 0 < better.metrics["kl_divergence"].value < plain.metrics["kl_divergence"].value


def test_a_file_that_is_cut_off_says_so(source, tmp_path):
    with (source.model_path / "model.gguf").open("rb") as whole:
        (file := tmp_path / "part.gguf").write_bytes(whole.read(5_000_000))
    with pytest.raises(InputError, match="cut off or damaged"):
        toolkit.get(file)


def test_the_tokenizer_of_another_model_is_refused(source, tmp_path):
    (file := tmp_path / "a.gguf").symlink_to(source.model_path / "model.gguf")
    shutil.copy(checkpoint_of("t5-small") / "tokenizer.json", tmp_path)
    with pytest.raises(InputError, match="does not give the tokens"):
        toolkit.get(file)
