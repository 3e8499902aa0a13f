"""Data of several chunks is scored as if it were read at once."""

import csv

import numpy as np
import pytest
from onnx import numpy_helper

import toolkit
from tests import tiny
from toolkit import progress
from toolkit.agreement.moments import Moments
from toolkit.data import Examples, read_texts
from toolkit.data.spool import Spool
from toolkit.data.tables import CHUNK_ROWS
from toolkit.errors import InputError
from toolkit.evaluation.dataset import Dataset
from toolkit.results.statistics import paired_drop, proportion

COUNT = 2 * CHUNK_ROWS + 1


def write_rows(path, texts, labels):
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([("text", "label"), *zip(texts, labels, strict=True)])
    return path


def test_every_chunk_counts(cli, words, tmp_path):
    random = np.random.default_rng(0)
    distinct = [" ".join(random.choice(tiny.VOCABULARY[4:], 5)) for _ in range(50)]
    picks, labels = random.integers(50, size=COUNT), random.integers(2, size=COUNT)
    data = write_rows(tmp_path / "rows.csv", [distinct[at] for at in picks], labels)
    noisy = tiny.text_net()
    for tensor in noisy.graph.initializer:
        if (values := numpy_helper.to_array(tensor)).dtype == np.float32 and values.ndim == 2:
            values = values + random.normal(0, values.std(), values.shape).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    changed = tiny.save(noisy, tmp_path / "changed.onnx")
    rows = tiny.tokens(*(tiny.tokenizer().encode(text).ids for text in distinct))
    ours, theirs = (tiny.bare_run(own, rows).argmax(1)[picks] for own in (changed, words.model))

    found = cli(
        "eval", changed, "--baseline", words.model, "--data", data, *words.flags, "--json"
    ).json
    (row,) = found["rows"]
    assert row["predicted"] == ours.tolist() != theirs.tolist() == found["baseline"]["predicted"]
    assert found["expected"] == labels.tolist()
    is_right, was_right = ours == labels, theirs == labels
    assert row["metrics"]["accuracy"] == vars(proportion(is_right.sum(), COUNT))
    lost, gained = (was_right & ~is_right).sum(), (is_right & ~was_right).sum()
    assert row["drop"] == vars(paired_drop(lost, gained, COUNT))
    assert row["agreement"] == pytest.approx(100 * (ours == theirs).mean())


def test_a_limit_draws_the_same_rows_and_a_warning_comes_once(text_bundle, tmp_path):
    labels = np.random.default_rng(0).integers(2, size=COUNT)
    data = write_rows(tmp_path / "rows.csv", ["good bad good bad"] * COUNT, labels)
    options = {"task_options": {"max_length": 4}, "label_map": {"maybe": "yes"}}
    with progress.reporting_to(keeper := progress.WarningKeeper()):
        result = toolkit.evaluate(text_bundle.path, data, limit=COUNT - 900, **options)
    assert result.expected == tuple(map(int, read_texts(data).sample(COUNT - 900).labels))
    assert sum("changes nothing" in text for text in keeper.kept) == 1
    cut = [text for text in keeper.kept if "were cut" in text]
    assert cut == ["3,197 of 3,197 texts were cut to 4 tokens."]


@pytest.mark.parametrize(("last", "error"), [("1", "mix class names"), ("", "label is missing")])
def test_the_labels_of_all_chunks_are_read_together(text_bundle, tmp_path, last, error):
    data = write_rows(tmp_path / "rows.csv", ["good"] * COUNT, [*["yes"] * (COUNT - 1), last])
    with pytest.raises(InputError, match=error):
        toolkit.evaluate(text_bundle.path, data)


def test_rows_keep_their_lines_when_they_are_drawn(tmp_path):
    chunks = [range(0, 5), range(5, 9), range(9, 20)]
    whole, *parts = (
        Examples(tmp_path, tuple(own), lines=tuple(2 * at for at in own))
        for own in (range(20), *chunks)
    )
    drawn = Dataset(parts).sample(7)
    assert list(drawn) == [whole.sample(7)]
    assert tuple(drawn.lines()) == whole.sample(7).lines


def test_a_spool_reads_as_a_list():
    items = [[index, str(index)] for index in range(COUNT)]
    spool = Spool(items)
    assert (len(spool), list(spool), spool[-1], spool[7]) == (COUNT, items, items[-1], items[7])
    assert spool[CHUNK_ROWS - 2 : CHUNK_ROWS + 2] == items[CHUNK_ROWS - 2 : CHUNK_ROWS + 2]
    with pytest.raises(IndexError):
        spool[COUNT]


def test_moments_gathered_in_blocks_are_numpys():
    values = np.random.default_rng(0).normal([1e6, 0, -5], [1, 10, 0.1], (100, 3))
    values[:40:3, 1], values[:10, 2] = np.nan, np.nan
    moments = Moments()
    for block in np.split(values, [10, 11, 60]):
        moments = moments.adding(block)
    assert moments.mean == pytest.approx(np.nanmean(values, 0))
    assert moments.variance(ddof=1).data == pytest.approx(np.nanvar(values, 0, ddof=1))
    assert moments.pooled_variance([1, 2]) == pytest.approx(np.nanvar(values[:, 1:]))
