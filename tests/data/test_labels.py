from pathlib import Path

import pytest

from toolkit.data import Examples, class_indices, read_class_names, read_texts
from toolkit.data.labels import imagenet_ids
from toolkit.errors import InputError

SENTIMENT = ["NEGATIVE", "POSITIVE"]
ANIMALS = ["tench, Tinca tinca", "crane", "crane", "tiger cat, tiger", "tiger, Panthera tigris"]
STARS = ["1", "2", "3", "4", "5"]


def match(labels, names, label_map=None):
    examples = Examples(Path("data"), ("input",) * len(labels), None, tuple(labels))
    if isinstance(names, int):
        return class_indices(examples, None, names, label_map)
    return class_indices(examples, names, len(names), label_map)


@pytest.mark.parametrize(
    ("labels", "names", "expected"),
    [
        (["positive", "Negative"], SENTIMENT, [1, 0]),
        (["tench", "tinca_tinca", "Tench, Tinca tinca", "TIGER"], ANIMALS, [0, 0, 0, 4]),
        (["cafe\u0301"], ["tea", "café"], [1]),
        (["1", "1.0", "007", "2,0", "3.000000000000000000e+00"], 8, [1, 1, 7, 2, 3]),
        (["1", "2.0", "04"], STARS, [0, 1, 3]),
        (["-1", "+1"], ["-1", "1"], [0, 1]),
        (["0", "1"], ["10", "20"], [0, 1]),
        (["n01443537", "n15075141", "n01440764-tench"], 1000, [1, 999, 0]),
        (["n01443537", "n15075141"], 1001, [2, 1000]),
        (["n01440764", "fish"], ["n09999999 fish", "n01440764"], [1, 0]),
        (["0", "999"], 1001, [1, 1000]),
        (["1", "1000"], 1001, [1, 1000]),
    ],
)
def test_matching(labels, names, expected):
    assert match(labels, names) == expected


@pytest.mark.parametrize(
    ("labels", "names", "message"),
    [
        (["postive"], SENTIMENT, r"'postive' \(data\).*Did you mean 'POSITIVE'.*--label-map"),
        (["crane"], ANIMALS, "more than one class: 1 .* and 2"),
        (["1", "2"], SENTIMENT, "'2' .*from 0 to 1"),
        (["-1"], 2, "'-1'"),
        (["0.5"], 2, "'0.5'"),
        (["1", "n/a"], 2, "'n/a'.*--labels"),
        (["positive", "0"], SENTIMENT, "mix class names"),
        (["0", "1", "4"], STARS, "mix class names"),
        (["n01440764"], 10, "no WordNet ids"),
        (["n00000001"], 1000, "not among"),
        (["5", "6"], 1001, "may mean class 5 or 6"),
    ],
)
def test_refusals(labels, names, message):
    with pytest.raises(InputError, match=message):
        match(labels, names)


def test_the_label_map_applies_first():
    assert match(["NEG", "pos", "0"], SENTIMENT, {"neg": "negative", "pos": "1"}) == [0, 1, 0]
    assert match(["0", "1.0"], SENTIMENT, {"0": "1", "1": "0"}) == [1, 0]
    assert match(["crane", "tench"], ANIMALS, {"crane": "2"}) == [2, 0]
    with pytest.raises(InputError, match=r"'2' \(given for 'pos' in --label-map"):
        match(["pos"], SENTIMENT, {"pos": "2"})


def test_a_label_map_that_changes_nothing_gets_a_warning(caplog):
    assert match(["0"], SENTIMENT, {"neg": "1"}) == [0]
    assert "changes nothing" in caplog.text


def test_a_sample_is_read_by_the_rule_of_the_whole(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("text,label\na,0\n" + "b,5\n" * 20)
    assert class_indices(read_texts(path).sample(1), None, 1001) == [6]


def test_unlabelled_data_and_a_wrong_number_of_names():
    with pytest.raises(InputError, match="has no labels"):
        class_indices(Examples(Path("data"), ("a",)), None, 2)
    with pytest.raises(InputError, match="3 classes but 2 class names"):
        class_indices(Examples(Path("data"), ("a",), None, ("0",)), SENTIMENT, 3)


def test_imagenet_names(shared):
    names = read_class_names(shared / "data/imagenet/synset_words.txt")
    assert imagenet_ids() == tuple(name[:9] for name in names)
    distinct = {name[10:]: index for index, name in enumerate(names) if name[10:] != "crane"}
    assert match(list(distinct), names) == list(distinct.values())
    assert match(["Cardigan", "cardigan", "great_white_shark"], names) == [264, 474, 2]
    with pytest.raises(InputError, match=r"134 .* and 517"):
        match(["crane"], names)
