"""Every task through every command, on tiny models of other families with random weights."""

import json

import numpy as np
import onnx
import pyarrow.parquet
import pytest
from onnx import numpy_helper

import toolkit
from tests.reference import assert_alike, call
from tests.tuning.timings import AMPLE_BUDGET, brief_timings, run_in_this_process
from toolkit.bundle import seal
from toolkit.compression.saving import save_variant
from toolkit.errors import InputError
from toolkit.graph.storage import from_proto

pytestmark = pytest.mark.real

TEXTS = [
    "Ada met Grace in Paris, and they ate well.",
    "Naïve café 😀 talk in 東京!",
    "Dull.",
    "The river runs past the old mill and on to the sea. " * 3,
]
LONG = " ".join(TEXTS * 3)
MAKE = """
import json, sys, tokenizers, torch, transformers as t
folder, texts = sys.argv[1], json.loads(sys.argv[2])
torch.manual_seed(0)
trained = tokenizers.ByteLevelBPETokenizer()
trained.train_from_iterator(texts, 330, 1, False, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
parts = json.loads(trained.to_str())["model"]
merges = list(map(tuple, parts["merges"]))
tokenizer = t.RobertaTokenizer(vocab=parts["vocab"], merges=merges, model_max_length=96)
def named(*labels):
    return dict(id2label=dict(enumerate(labels)), label2id={n: i for i, n in enumerate(labels)})
def roberta(**more):
    return t.RobertaConfig(vocab_size=330, hidden_size=32, num_hidden_layers=2,
        num_attention_heads=2, intermediate_size=64, max_position_embeddings=98,
        type_vocab_size=1, initializer_range=0.3, **more)
def bart(**more):
    sides = {f"{side}coder_{name}": size for side in ("en", "de")
             for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()}
    return t.BartConfig(vocab_size=330, d_model=32, max_position_embeddings=96, init_std=0.3,
                        **sides, **more)
for name, model in {
    "tags": t.RobertaForTokenClassification(roberta(**named("O", "B-PER", "I-PER", "B-LOC"))),
    "topics": t.RobertaForSequenceClassification(
        roberta(problem_type="multi_label_classification", **named("a", "b", "c"))),
    "spans": t.RobertaForQuestionAnswering(roberta()),
    "bart-spans": t.BartForQuestionAnswering(bart()),
    "entails": t.BartForSequenceClassification(bart(**named("entailment", "neutral", "not"))),
}.items():
    model.save_pretrained(f"{folder}/{name}")
    tokenizer.save_pretrained(f"{folder}/{name}")
"""


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory, in_transformers):
    folder = tmp_path_factory.mktemp("families")
    in_transformers(MAKE, folder, json.dumps(TEXTS))
    return folder


def test_roberta_tags(as_transformers, checkpoints):
    calls = [call(TEXTS, aggregation_strategy=way) for way in ("none", "simple", "first")]
    as_transformers(
        "ner", checkpoints / "tags", [*calls, call(LONG, aggregation_strategy="simple", stride=9)]
    )


def test_roberta_with_several_labels_and_its_features(as_transformers, checkpoints):
    calls = [call(TEXTS, top_k=None), call({"text": LONG, "text_pair": TEXTS[0]}, truncation=True)]
    scores = as_transformers("text-classification", checkpoints / "topics", calls)[0][0]
    assert sum(entry["score"] for entry in scores) != pytest.approx(1, abs=0.01)
    as_transformers("feature-extraction", checkpoints / "topics", [call(TEXTS)])


@pytest.mark.parametrize("name", ["spans", "bart-spans"])
def test_questions(as_transformers, checkpoints, name):
    calls = [call(question="Who ate?", context=text, top_k=2) for text in (TEXTS[0], LONG)]
    as_transformers("question-answering", checkpoints / name, calls)


def test_bart_entailment(as_transformers, checkpoints):
    calls = [call([*TEXTS, LONG], ["sea", "mill"], multi_label=each) for each in (True, False)]
    as_transformers("zero-shot-classification", checkpoints / "entails", calls)


def test_onnx_false_runs_torch(checkpoints):
    with toolkit.pipeline("ner", checkpoints / "tags", onnx=False) as tag:
        assert tag.model.backend == "torch"
        assert_alike(tag(TEXTS), toolkit.pipeline("ner", checkpoints / "tags")(TEXTS))


def test_a_model_for_another_task_is_refused(checkpoints):
    with pytest.raises(InputError, match="trained for token-classification, not for question"):
        toolkit.pipeline("question-answering", checkpoints / "tags")


def test_a_long_question_is_cut_with_a_warning(checkpoints):
    with pytest.warns(UserWarning, match="1 of 1 questions were cut to 24 tokens"):
        found = toolkit.pipeline(model=checkpoints / "spans")(LONG, LONG)
    assert LONG[found["start"] : found["end"]] == found["answer"] != ""


def labelled(task, index):
    text = f"{TEXTS[index % 4]} {'the sea ' * (index // 4)}".strip()
    return {
        "question-answering": {
            "question": f"Who {index}?",
            "context": text,
            "answers": ["Ada", "the sea"],
        },
        "ner": {"tokens": text.split(), "tags": ["B-PER"] + ["O"] * (len(text.split()) - 1)},
        "feature-extraction": {
            "sentence1": text,
            "sentence2": TEXTS[index % 3],
            "score": index % 5,
        },
        "zero-shot-classification": {"text": text, "label": ["sea", "mill"][index % 2]},
    }[task]


@pytest.mark.parametrize(
    ("task", "name", "metric", "column"),
    [
        ("question-answering", "spans", "f1", "answer"),
        ("ner", "tags", "f1", "entities"),
        ("feature-extraction", "topics", "spearman", "similarity"),
        ("zero-shot-classification", "entails", "accuracy", "label_2"),
    ],
)
def test_every_command(checkpoints, cli, tmp_path, task, name, metric, column):
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps(labelled(task, index)) + "\n" for index in range(48)))
    model = [checkpoints / name, "--task", task]
    labels = ["--candidate-labels", "sea,mill"] if task.startswith("zero") else []

    scored = cli("eval", *model, "--data", data, "--variant", "float,int8", "--json").json["rows"]
    assert [row["metric"] for row in scored] == [metric] * 2
    assert scored[1]["drop"]["low"] <= scored[1]["drop"]["value"] <= scored[1]["drop"]["high"]
    assert scored[1]["agreement"] > 60

    timed = cli("bench", *model, "--seq-len", 32, "--duration", "0.2s", "--profile", "--json").json
    assert min(stage["ms"] for row in timed["rows"] for stage in row["profile"]["stages"]) > 0

    options = ["--budget", f"{AMPLE_BUDGET}s", "--max-drop", 20, "--backend", "onnxruntime"]
    with brief_timings():
        tuned = run_in_this_process("tune", *model, "--data", data, *options, "--json").json
    assert tuned["metric"] == metric
    int8 = [row for row in tuned["candidates"] if row["variant"] == "int8"]
    assert any(row["search"] and row["throughput"] for row in int8)

    assert cli("run", tuned["path"], data, *labels, "--output", tmp_path / "out.parquet").code == 0
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert (len(table), table[column].null_count) == (48, 0)


def with_noise(bundle, size, folder):
    model, random = onnx.load(bundle.model_path), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 2 and tensor.data_type == tensor.FLOAT:
            weights = numpy_helper.to_array(tensor)
            noise = random.normal(0, size * weights.std(), weights.shape).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(weights + noise, tensor.name))
    folder.mkdir()
    noisy = save_variant(bundle, folder, from_proto(model), bundle.info)
    return seal(folder, noisy.info.model_copy(update={"variant": "float"})).path


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("question-answering", "spans"),
        ("ner", "tags"),
        ("feature-extraction", "topics"),
        ("text-classification", "topics"),
        ("zero-shot-classification", "entails"),
    ],
)
def test_unlabelled_data_tells_a_ruined_model_from_a_sound_one(
    checkpoints, cli, tmp_path, task, name
):
    texts = [f"{TEXTS[index % 4]} {'the sea ' * (index // 4)}" for index in range(48)]
    rows = [
        {"question": "Who?", "context": own} if task.startswith("question") else {"text": own}
        for own in texts
    ]
    (data := tmp_path / "data.jsonl").write_text("".join(json.dumps(own) + "\n" for own in rows))
    source = toolkit.get(checkpoints / name, task=task, variant="float").bundle
    gate = ["--variant", "float", "--baseline", source.path, "--data", data, "--max-drop", 5]
    if task.startswith("zero"):
        gate += ["--candidate-labels", "sea,mill,talk"]
    for size, code in ((1e-5, 0), (1, 1)):
        ran = cli("eval", with_noise(source, size, tmp_path / f"noise-{code}"), *gate, "--json")
        assert ran.code == code, ran.err
        assert json.loads(ran.out)["rows"][0]["metric"] == "agreement"
