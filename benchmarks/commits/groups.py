"""What `against_commit.py` measures: one function for each group of benchmarks.

The number after a timed benchmark's name is the seconds that it may take.
"""

from collections.abc import Callable, Iterator, Sequence

from commits.accuracy import Accuracy, Agreement, Closeness, Untimed
from commits.checkouts import Model
from commits.figures import Quantity
from commits.inputs import AMINO_ACIDS, Inputs
from commits.timed import CPU_TIME, PEAK_MEMORY, TIME, Call, Command, Reported, Serving, Timed
from common.published_models import PUBLISHED_MODELS

Benchmarks = Iterator[Timed | Untimed]

TOOLKIT = ("-m", "toolkit")
IMAGE, FEATURES = (1, 3, 224, 224), 50
SENTENCE = "Ada Lovelace wrote a warm and funny letter in London."


def plain(name: str, variant: str) -> Model:
    return Model(f"{name} {variant}", name, {"variant": variant})


RESNET, RESNET_INT8 = plain("resnet50", "float"), plain("resnet50", "int8")
BERT, BERT_INT8 = plain("distilbert-sst2", "float"), plain("distilbert-sst2", "int8")


def pruned(name: str, inputs: Inputs) -> Model:
    """Return the variant that `tune` chose in docs/benchmarks.md, calibrated on fewer samples."""
    if name == "distilbert-sst2":
        options = {"prune": 0.45, "recipe": "static", "calibration": inputs.sentence_table(200)}
    else:
        options = {"prune_by": "positions", "calibration": inputs.calibration_images(25)}
        options |= {"prune": 0.36} if name == "resnet50" else {"prune": 0.31, "recipe": "static"}
    return Model(f"{name} pruned-int8", name, {"variant": "pruned-int8", **options})


def published(name: str, variant: str, inputs: Inputs) -> Model:
    options = {"variant": variant}
    if variant == "int8":
        options["calibration"] = inputs.published_arrays(name, "calib", 32)
    return Model(f"{name} {variant}", inputs.data.parent / "models" / f"{name}.onnx", options)


def estimator(name: str, format: str = "onnx") -> Model:
    return Model(name, name, {"features": FEATURES, "format": format})


def infer(model: Model, shape: Sequence[int], seconds: float, backend: str = "onnxruntime") -> Call:
    size = "one image" if shape == IMAGE else "x".join(map(str, shape))
    arguments = {"model": model, "backend": backend, "shape": shape}
    return Call(f"{model.name}, {size}, {backend}", seconds, "infer", arguments)


def on_backend(backend: str, format: str, seconds: float) -> Call:
    model = Model(RESNET.name, "resnet50", {"variant": "float", "format": format})
    return infer(model, IMAGE, seconds, backend)


def pipeline(task: str, model: Model, seconds: float, *inputs: object, **options: object) -> Call:
    count = len(inputs[0]) if inputs and isinstance(inputs[0], list) else 1
    arguments = {"task": task, "model": model, "inputs": inputs, "options": options}
    return Call(f"{model.name} pipeline, {count} at a time", seconds, "pipeline", arguments)


def making(name: str, seconds: float, *arguments: object) -> Command:
    quantities = TIME, CPU_TIME, PEAK_MEMORY
    return Command(name, seconds, (*TOOLKIT, *arguments), quantities, makes_models=True)


def labelled(model: Model, inputs: Inputs, data: str) -> Accuracy:
    return Accuracy(f"{model.name} on {data}", model, ("--data", inputs.data / data))


def startup(inputs: Inputs) -> Benchmarks:
    yield Command("toolkit --help", 10, (*TOOLKIT, "--help"), [TIME])
    yield Command("toolkit detect", 10, (*TOOLKIT, "detect"), [TIME])
    yield Command("toolkit run, one sentence", 25, (*TOOLKIT, "run", BERT_INT8, SENTENCE))


def accuracy(inputs: Inputs) -> Benchmarks:
    for model in (RESNET, RESNET_INT8, pruned("resnet50", inputs), pruned("vit-base", inputs)):
        yield labelled(model, inputs, "imagenet/val")
    for model in (BERT, BERT_INT8, pruned("distilbert-sst2", inputs)):
        yield labelled(model, inputs, "sst2/dev.tsv")
    yield labelled(plain("distilbert-squad", "int8"), inputs, "squad/dev.json")
    yield labelled(plain("bert-ner", "int8"), inputs, "wikigold/wikigold.conll.txt")
    yield labelled(plain("minilm", "int8"), inputs, "stsb/dev.tsv")


def latency(inputs: Inputs) -> Benchmarks:
    for model in (RESNET, RESNET_INT8, pruned("resnet50", inputs), pruned("vit-base", inputs)):
        yield infer(model, IMAGE, 30)
    for model in (BERT, BERT_INT8, pruned("distilbert-sst2", inputs)):
        yield infer(model, (1, 128), 30)
    yield infer(BERT_INT8, (1, 12), 30)


def published_files(inputs: Inputs) -> Benchmarks:
    for name, description in PUBLISHED_MODELS.items():
        int8, floats = (published(name, variant, inputs) for variant in ("int8", "float"))
        images = inputs.published_arrays(name, "val", 16)
        yield Closeness(int8.name, int8, floats, description, images)
        yield infer(int8, IMAGE, 20, "openvino")


def pipelines(inputs: Inputs) -> Benchmarks:
    for model in (BERT, BERT_INT8, pruned("distilbert-sst2", inputs)):
        yield pipeline("sentiment-analysis", model, 25, inputs.sentences("dev", 48))
    yield pipeline("sentiment-analysis", BERT_INT8, 20, SENTENCE)
    question = {"question": "Who wrote?", "context": SENTENCE}
    yield pipeline("question-answering", plain("distilbert-squad", "int8"), 20, **question)
    yield pipeline("ner", plain("bert-ner", "int8"), 20, SENTENCE)
    yield pipeline("feature-extraction", plain("minilm", "int8"), 20, SENTENCE)


def loading(inputs: Inputs) -> Benchmarks:
    english = {"table": inputs.sentence_table(5000), "model": BERT_INT8}
    yield Call("batches of 5,000 sentences in a DataFrame", 25, "batches", english)
    proteins = {"table": inputs.protein_table(5000), "vocabulary": AMINO_ACIDS}
    yield Call("batches of 5,000 proteins in a DataFrame", 20, "batches", proteins)
    script = "import sys, toolkit\nfor _ in toolkit.batches(*sys.argv[1:]): pass"
    from_file = "-c", script, inputs.sentence_table(20_000), BERT_INT8
    yield Command("batches of 20,000 sentences in a CSV file", 30, from_file)
    to_parquet = "run", BERT_INT8, inputs.sentence_table(200), "--output", "answers.parquet"
    yield Command("toolkit run, 200 sentences to Parquet", 40, (*TOOLKIT, *to_parquet))


def backends(inputs: Inputs) -> Benchmarks:
    yield on_backend("onnxruntime-bind", "onnx", 20)
    yield on_backend("openvino", "onnx", 30)
    yield on_backend("torch", "torch", 50)
    yield on_backend("tensorflow", "tensorflow", 50)


def estimators(inputs: Inputs) -> Benchmarks:
    for name, backend in (("linear-regression", "numpy"), ("random-forest", "onnxruntime-bind")):
        yield Agreement(name, estimator(name), inputs.random_rows(20_000, FEATURES))
        for rows in (1, 10_000):
            yield infer(estimator(name), (rows, FEATURES), 15, backend)
    yield infer(estimator("linear-regression", "sklearn"), (10_000, FEATURES), 25, "sklearn")


def serving(inputs: Inputs) -> Benchmarks:
    for model in (RESNET_INT8, BERT_INT8):
        yield Serving(f"serving {model.name}", 100, model)


def building(inputs: Inputs) -> Benchmarks:
    int8 = "--variant", "int8"
    small = published("ultraface", "float", inputs)
    samples = "--calibration", inputs.published_arrays("ultraface", "calib", 32)
    yield making("making ultraface int8", 60, "get", small, *int8, *samples)
    yield making("making distilbert-sst2 int8", 40, "get", BERT, *int8)
    data = "--data", inputs.data / "imagenet/val", "--limit", 25
    yield Command("toolkit eval, resnet50 int8", 30, (*TOOLKIT, "eval", RESNET_INT8, *data))


def tuning(inputs: Inputs) -> Benchmarks:
    linear = "linear-regression", "--features", FEATURES
    yield making("tuning linear-regression", 240, "tune", *linear, "--output", "tuned")


def fitting(inputs: Inputs) -> Benchmarks:
    options = "--variant", "int8", "--calibration", inputs.calibration_images(25)
    yield making("making resnet50 fitted int8", 330, "get", RESNET, *options)


def large_models(inputs: Inputs) -> Benchmarks:
    bart, labels = plain("bart-mnli", "int8"), ["history", "sport", "cooking"]
    yield labelled(bart, inputs, "mnli/dev_matched.jsonl")
    yield pipeline("zero-shot-classification", bart, 60, SENTENCE, candidate_labels=labels)


def compilers(inputs: Inputs) -> Benchmarks:
    yield on_backend("torch-compile", "torch", 180)
    yield on_backend("zentorch", "torch", 180)
    yield on_backend("zentf", "tensorflow", 60)


def long_tuning(inputs: Inputs) -> Benchmarks:
    data = "--data", inputs.data / "sst2/dev.tsv", "--calibration", inputs.sentence_table(200)
    yield making("tuning distilbert-sst2", 3600, "tune", BERT, *data, "--output", "tuned")


def containers(inputs: Inputs) -> Benchmarks:
    yield Reported(
        "image of resnet50 int8",
        0,
        (*TOOLKIT, "build", RESNET_INT8),
        Quantity("size", "MB"),
        lambda built: built["size_bytes"] / 1e6,
    )
    yield Reported(
        "resnet50 int8 in a container",
        90,
        (*TOOLKIT, "bench", RESNET_INT8, "--container", "--duration", "1s"),
        Quantity("latency", "ms"),
        lambda result: result["rows"][0]["latency_ms"]["p50"],
    )


Groups = dict[str, Callable[[Inputs], Benchmarks]]

DEFAULT_GROUPS: Groups = {
    "startup": startup,
    "accuracy": accuracy,
    "latency": latency,
    "published": published_files,
    "pipelines": pipelines,
    "loading": loading,
    "backends": backends,
    "estimators": estimators,
    "serving": serving,
    "building": building,
    "tuning": tuning,
}
# These take long, or need a container engine, a C++ compiler or an AMD CPU.
GROUPS: Groups = DEFAULT_GROUPS | {
    "fitting": fitting,
    "large-models": large_models,
    "compilers": compilers,
    "long-tuning": long_tuning,
    "containers": containers,
}
