import pytest

from toolkit.data import parse_label_map, read_class_names
from toolkit.errors import InputError


@pytest.fixture
def write(tmp_path):
    def write(content, name="labels"):
        (tmp_path / name).write_text(content, "utf-8")
        return tmp_path / name

    return write


def test_label_maps(write):
    expected = {"neg": "NEGATIVE", "pos": "1"}
    assert parse_label_map("neg=NEGATIVE, pos = 1,") == expected
    assert parse_label_map(str(write('{"neg": "NEGATIVE", "pos": 1}', "a=b.json"))) == expected
    assert len(parse_label_map(",".join(f"label{n}={n}" for n in range(1000)))) == 1000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a=1,b", "'b', not LABEL=CLASS"),
        ("a=", "not LABEL=CLASS"),
        ("a=1,a=2", "two different values"),
        ("none.json", "neither LABEL=CLASS nor a file"),
    ],
)
def test_bad_label_maps(text, message):
    with pytest.raises(InputError, match=message):
        parse_label_map(text)


@pytest.mark.parametrize("content", ["[1]", '{"a": null}', '{"a": 1, "a": 2}', '{"a": 1,}'])
def test_bad_label_map_files(write, content):
    with pytest.raises(InputError, match=r"map\.json"):
        parse_label_map(str(write(content, "map.json")))


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffcat\r\nhot dog \r\n\r\n",
        "0: cat\n1: hot dog\n",
        '["cat", "hot dog"]',
        '{"1": "hot dog", "0": "cat"}',
        '{"model_type": "bert", "id2label": {"0": "cat", "1": "hot dog"}}',
    ],
)
def test_class_names(write, content):
    assert read_class_names(write(content)) == ("cat", "hot dog")


@pytest.mark.parametrize("content", ["n01440764\ttench\n", '{"0": ["n01440764", "tench"]}'])
def test_a_wordnet_id_stays_with_its_name(write, content):
    assert read_class_names(write(content)) == ("n01440764 tench",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cat\n\ndog\n", "line 2, is empty"),
        ("cat\tanimal\nrose\tplant\n", "line 1, has several columns"),
        ('{"1": "cat", "2": "dog"}', "no name for class 0"),
        ('{"model_type": "bert"}', "id2label"),
        ('["cat",\n', "line 2, is not valid JSON"),
        ("[]", "no class names"),
        ("id,name\n", "no class names below its header"),
        ('{"label2id": {"cat": 0, "dog": null}}', "gives 'dog' the index 'null'"),
    ],
)
def test_bad_class_names(write, content, message):
    with pytest.raises(InputError, match=message):
        read_class_names(write(content))


@pytest.mark.parametrize(
    "content",
    [
        *(f"1{mark}hot dog\n2{mark}ant\n\n0{mark}cat\n" for mark in (" ", "\t", ": ", ",", ". ")),
        "hot dog 1\nant 2\ncat 0\n",
        '"hot dog";1\nant;2\ncat;0;\n',
        "Classes\n1 hot dog\n2 ant\n0 cat\n",
        "id,name\n1,hot dog\n2,ant\n0,cat\n",
        "Label\tClass ID\nhot dog\t1\nant\t2\ncat\t0\n",
        'index,mid,display_name\n1,/m/1,"hot dog"\n2,/m/2,ant\n0,/m/0,cat\n',
        '{"hot dog": 1, "ant": 2, "cat": 0}',
        '{"model_type": "bert", "label2id": {"hot dog": "1", "ant": "2", "cat": "0"}}',
        '[{"id": 1, "name": "hot dog"}, {"id": 2, "name": "ant"}, {"id": 0, "name": "cat"}]',
        '[[1, "hot dog"], [2, "ant"], [0, "cat"]]',
    ],
)
def test_indices_decide_the_order(write, content):
    assert read_class_names(write(content)) == ("cat", "hot dog", "ant")


@pytest.mark.parametrize(
    "names", [("1 star", "2 stars"), ("50 km/h", "30 km/h"), ("class 1", "class 0"), ("1", "0")]
)
def test_numbers_that_belong_to_the_names(write, names):
    assert read_class_names(write("\n".join(names))) == names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0 cat\n2 dog\n", "no name for class 1"),
        ("2 cat\n1 dog\n", "no name for class 0"),
        ("id,name\n1,cat\n2,dog\n", "no name for class 0"),
        ("0 cat\n0 dog\n", "class 0 two names"),
        ("1 cat\n0 dog\nant\n", "line 3, has no index"),
    ],
)
def test_indices_that_do_not_count_from_0(write, content, message):
    with pytest.raises(InputError, match=message):
        read_class_names(write(content))
