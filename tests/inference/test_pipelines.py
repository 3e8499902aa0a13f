import base64
import csv
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest

import toolkit
from tests.reference import assert_alike
from toolkit.errors import InputError

TEXTS = [
    " ".join(["a warm film", "not good", "dull"][row % 3 :] * (1 + row % 7)) for row in range(300)
]


@pytest.fixture(scope="module")
def classify(text_bundle):
    return toolkit.pipeline(model=text_bundle.path)


def test_every_kind_of_source_gives_the_same(classify, tmp_path):
    want = [classify(text)[0] for text in TEXTS]
    frame = pandas.DataFrame({"words": TEXTS, "other": 1})
    frame.to_csv(tmp_path / "a.csv")
    for source in (TEXTS, tuple(TEXTS), frame, frame["words"], tmp_path / "a.csv"):
        assert_alike(classify(source), want)
    assert_alike(list(classify(iter(TEXTS))), want)
    assert classify([]) == []


def test_an_iterator_is_read_as_its_results_are(classify):
    numbers = itertools.count()
    next(classify(("good" for _ in numbers), batch_size=1))
    assert next(numbers) == 1


def test_threads_share_a_pipeline_whatever_their_options(classify):
    def ask(index):
        return classify(TEXTS[index], top_k=1 + index % 2)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(300))) == list(map(ask, range(300)))


def test_a_cut_is_warned_of_at_the_callers_line(classify):
    with pytest.warns(UserWarning, match="1 of 2 texts were cut to 5 tokens") as caught:
        cut, whole = classify(["good " * 9, "good " * 3], max_length=5)
    assert cut == whole
    assert caught[0].filename == __file__


def test_older_names_for_options(classify):
    (scores,) = classify("dull", return_all_scores=True)
    assert [entry["label"] for entry in scores] == ["no", "yes"]


def test_half_a_surrogate_pair_is_an_unknown_word(classify):
    assert classify("good \ud83d") == classify("good ?")


def test_the_bar_counts_every_row(classify, capsys):
    classify(TEXTS, progress=True)
    assert "300/300" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "named", "message"),
    [
        (["a"], {"topk": 1}, "no option 'topk'. Did you mean 'top_k'"),
        (["a"], {"top_k": 0}, "top_k cannot be '0'"),
        ([["a", None]], {}, "row 1, has nothing"),
        ([None], {}, "cannot be read as texts"),
        (["a", "b"], {}, "Put several inputs in a list"),
    ],
)
def test_bad_calls(classify, arguments, named, message):
    with pytest.raises(InputError, match=message) as caught:
        classify(*arguments, **named)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    ("arguments", "named", "message"),
    [
        (["sentiment"], {}, "Did you mean 'sentiment-analysis'"),
        (["ner"], {"device": 0}, "does not take device=0"),
        (["ner"], {"aggregation_strategy": "all"}, "'simple'"),
        (["ner", "distilbert-sst2"], {}, "trained for text-classification"),
        (["zero-shot-classification"], {"hypothesis_template": "It is."}, "where the label goes"),
    ],
)
def test_a_bad_pipeline_is_refused_before_any_download(home, arguments, named, message):
    with pytest.raises(InputError, match=message):
        toolkit.pipeline(*arguments, **named)
    assert not (home / "downloads").exists()


def test_photos_as_bytes_addresses_and_bad_arrays(colour_bundle, colours, closed_port):
    name_colour, photo = (
        toolkit.pipeline(model=colour_bundle.path),
        next(colours.data.glob("green/*")),
    )
    address = "data:image/png;base64," + base64.b64encode(photo.read_bytes()).decode()
    assert name_colour(photo)[0]["label"] == "green"
    assert_alike(name_colour([photo.read_bytes(), address]), [name_colour(photo)] * 2)
    for given, message in [
        (f"http://127.0.0.1:{closed_port}/a.png", "could not be fetched"),
        (np.full((9, 9, 3), -2.0), "before any normalization"),
        (np.zeros((9, 9, 9)), "is not an image"),
    ]:
        with pytest.raises(InputError, match=message):
            name_colour(given)


def read_back(path):
    if path.suffix == ".parquet":
        return pandas.read_parquet(path).to_dict("records")
    if path.suffix == ".json":
        return json.loads(path.read_text())["predictions"]
    lines = path.read_text().splitlines()
    return list(map(json.loads, lines) if path.suffix == ".jsonl" else csv.DictReader(lines))


@pytest.mark.parametrize("suffix", ["parquet", "json", "jsonl", "csv"])
def test_run_scores_a_file_of_several_chunks_in_order(classify, cli, tmp_path, suffix):
    texts = TEXTS * 15
    pandas.DataFrame({"text": texts}).to_csv(tmp_path / "in.csv")
    ran = cli(
        "run", classify.bundle.path, tmp_path / "in.csv", "--output", tmp_path / f"o.{suffix}"
    )
    assert "Wrote 4,500 predictions" in ran.err
    rows = read_back(tmp_path / f"o.{suffix}")
    assert [row["input"] for row in rows] == texts
    found = [{"label": row["label"], "score": float(row["score"])} for row in rows]
    assert_alike(found, classify(texts))


def test_a_failed_run_leaves_the_old_output(colour_bundle, colours, cli, tmp_path):
    (tmp_path / "bad.png").write_bytes(b"\x89PNG and no more")
    (output := tmp_path / "out.parquet").write_text("old")
    ran = cli("run", colour_bundle.path, colours.data, tmp_path / "bad.png", "--output", output)
    ran.refused(2, "bad.png")
    assert (output.read_text(), len(list(tmp_path.iterdir()))) == ("old", 2)
