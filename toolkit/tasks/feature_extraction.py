"""Feature extraction, which gives each token's state or one embedding for each text."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar, TypedDict

import numpy as np
from numpy.typing import NDArray

from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import Pooling
from toolkit.bundle.output_kinds import Kind
from toolkit.bundle.processing import STEPS_FILE
from toolkit.data import Columns, Examples, Feed
from toolkit.data.corpora import documents_in
from toolkit.data.examples import concatenate
from toolkit.data.labels import given_labels
from toolkit.data.queries import grouped_by_query
from toolkit.data.sources import open_tables
from toolkit.data.tables import positions
from toolkit.data.text_files import excerpt
from toolkit.data.texts import examples_in
from toolkit.errors import InputError
from toolkit.processors.raw_outputs import of_several_rows, summary
from toolkit.processors.runner import BatchRunner
from toolkit.processors.text import OtherOutputs
from toolkit.tasks.common.call_forms import CallForms, Keywords
from toolkit.tasks.common.embedding_texts import EmbeddingProcessor
from toolkit.tasks.common.embeddings import embedding_agreement, pack, unpack
from toolkit.tasks.common.heads import Head, float_outputs
from toolkit.tasks.common.pooling import EmbeddingOptions, finish, normalize, pool
from toolkit.tasks.common.pooling_files import MODULE_PATTERNS, read_pooling
from toolkit.tasks.common.retrieval import GRADE_NAMES, QUERY_PAIRS, Retrieval, SearchTask
from toolkit.tasks.common.task import Answer, LabelMap, Prediction, SampleScores, stacked
from toolkit.tasks.common.text_task import TruncationOptions
from toolkit.tasks.common.vector_search import VectorSearch

_TYPICAL_DOCUMENTS = 5000
# What exporters call an embedding that the graph makes itself. BERT's `pooler_output` is not one.
_EMBEDDING_NAMES = re.compile(
    r"(sentence|text|pooled)[_ ]?embed(ding)?s?|embeddings?|dense_vecs", re.IGNORECASE
)


class _Options(EmbeddingOptions, TruncationOptions):
    pass


class Features(TypedDict, total=False):
    """An embedding with pooling, and the tokens' states without. A pair has them for both texts."""

    embedding: NDArray[np.float32]
    states: NDArray[np.float32]
    pair_embedding: NDArray[np.float32]
    pair_states: NDArray[np.float32]
    similarity: float


class _Head(Head):
    loader = "AutoModel"
    architectures = ("ForMaskedLM", "ForPreTraining", "Model")
    other_architectures = (
        "ForSequenceClassification",
        "ForQuestionAnswering",
        "ForTokenClassification",
    )
    optional_weights = ("pooler.",)
    extra_files, version = MODULE_PATTERNS, 1

    def is_trained_for(self, architecture: str, config: Mapping[str, Any]) -> bool:
        is_text_encoder = "vocab_size" in config and "LMHead" not in architecture
        return is_text_encoder and super().is_trained_for(architecture, config)

    def files_to_fetch(self, checkpoint: Path) -> tuple[str, ...]:
        return self.extra_files if (checkpoint / "modules.json").exists() else ()

    def describe(self, checkpoint: Path, folder: Path, config: Any) -> dict[str, Any]:
        outputs = float_outputs(last_hidden_state=("batch", "length", config.hidden_size))
        return {"outputs": outputs, "pooling": read_pooling(checkpoint, folder)}


class _CallForms(CallForms):
    default_model = "minilm"
    own_options = ("return_tensors", "tokenize_kwargs")

    def task_options(self, options: Keywords) -> Keywords:
        return {**(options.get("tokenize_kwargs") or {}), **super().task_options(options)}

    def result(self, given: Any, prediction: Prediction, options: Keywords) -> Any:
        if "pair_states" in prediction or "pair_embedding" in prediction:
            raise InputError("Features are of single texts, not pairs.", "Give one column alone.")
        is_pooled = "embedding" in prediction
        values = prediction["embedding"] if is_pooled else prediction["states"][None]
        return values if options.get("return_tensors") else values.tolist()


class FeatureExtraction(SearchTask):
    """The two texts of a pair are embedded separately, and compared by their cosine."""

    name = "feature-extraction"
    processor_type: ClassVar[type[EmbeddingProcessor]] = EmbeddingProcessor
    processor: EmbeddingProcessor
    output = Features
    head = _Head()
    call_forms = _CallForms()
    options = _Options
    run_options: ClassVar[Mapping[str, Any]] = {"pooling": True}
    metrics = ("spearman",)
    has_pooling = True
    retrieval_type: ClassVar[type[Retrieval]] = VectorSearch

    def check(self) -> None:
        name, cases = self.info.main_output.name, read_cases(self.bundle.path)
        output = cases[0].outputs[name]
        if output.ndim not in (2, 3) or output.dtype.kind != "f" or self.bundle.labels():
            raise self.wrong_output(name, "a state for each token, or an embedding")
        if (pooling := self.info.pooling) and not pooling.unsupported:
            self._embedding(cases[0].outputs[self._embedding_output()][0], pooling, 0)

    def _embedding_output(self, options: _Options | None = None) -> str:
        """Return the output to pool: the graph's own embedding, unless the user named another."""
        main, is_chosen = self.info.main_output, options and isinstance(options.pooling, str)
        if is_chosen or (self.info.pooling and self.info.pooling.is_mode_chosen):
            if len(main.shape) == 2:
                raise InputError(
                    f"{self.info.name} does its own pooling, so no mode can be chosen.",
                    "Leave out --pooling, or name its tokens' states with --output-name.",
                )
            return main.name
        outputs = () if self.info.output_name else self.info.outputs
        vectors = (spec.name for spec in outputs if len(spec.shape) == 2)
        return next(filter(_EMBEDDING_NAMES.fullmatch, vectors), main.name)

    @classmethod
    def typical_inputs(cls, queries: Examples) -> Examples:
        """Add documents from all over the corpus, as an index takes most of the work."""
        assert queries.corpus
        step = -(-sum(1 for _ in documents_in(queries.corpus)) // _TYPICAL_DOCUMENTS)
        documents = [text for _, text in islice(documents_in(queries.corpus), 0, None, step)]
        some = queries.sample(max(len(documents) // 4, 1)).inputs
        return Examples(queries.source, (*some, *documents), options=queries.options)

    @classmethod
    def table_chunks(cls, path: Path, columns: Columns) -> Iterable[Examples]:
        # Columns that the user names are scored by their similarity, as any other pairs are.
        searching = columns.with_pair_names(() if columns.text_pair else QUERY_PAIRS)
        first = next(rest := iter(open_tables(path, searching)()))
        tables = chain([first], rest)
        if not any(all(positions(first, [n]) for n in pair) for pair in searching.pair_names):
            return examples_in(tables, columns, cls.processor_type.label_names)
        pairs = concatenate(examples_in(tables, searching, GRADE_NAMES))
        return Feed.of(grouped_by_query(pairs) if pairs.pairs else pairs).chunks

    @cached_property
    def _step_weights(self) -> dict[str, NDArray[Any]]:
        if STEPS_FILE not in self.info.files:
            return {}
        with np.load(self.bundle.path / STEPS_FILE) as arrays:
            return dict(arrays)

    def _pooling(self, options: _Options) -> Pooling | None:
        """Return how to make an embedding, or None if the tokens' states are wanted."""
        given = options.names_given
        if options.pooling is False and given[1:]:
            raise InputError(
                f"{given[1]} is for embeddings, not for the tokens' states.", "Turn pooling on."
            )
        if not given or options.pooling is False:
            return None
        pooling = options.applied_to(self.info.pooling or Pooling())
        if pooling.unsupported:
            raise InputError(
                f"The sentence embedding of {self.info.name} needs {pooling.unsupported}, which "
                "toolkit does not have.",
                "Use its token states, or export the whole model to ONNX.",
            )
        return pooling

    def _embedding(self, output: NDArray[Any], pooling: Pooling, prompt_tokens: int) -> Any:
        """Make an embedding of one text's states, or of the vector of a graph that pools itself."""
        if output.ndim == 2:
            output = pool(output, pooling, prompt_tokens, self._step_weights)
        return finish(output, pooling)

    def predict_part(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        options, count, processor = _Options.of(examples.options), len(examples), self.processor
        pooling, texts = self._pooling(options), [*examples.inputs, *(examples.pairs or ())]
        settings = pooling or Pooling()
        limit = processor.encoder.limit(options.max_length or settings.max_length)
        with runner.stage("preprocessing"):
            rows, cut = processor.prompted_rows(texts, settings, limit)
            skipped = 0 if settings.include_prompt else processor.prompt_tokens(settings)
        runner.note_truncated(len({index % count for index in cut}), limit)
        values: list[Any] = [None] * len(rows)
        others: OtherOutputs = [{}] * len(rows)
        name = self._embedding_output(options) if pooling else self.info.main_output.name
        for indices, (output,), batch_others in processor.run(runner, rows, count, name):
            for index, row, more in zip(indices, output, batch_others, strict=False):
                own = row[: len(rows[index].ids)] if row.ndim == 2 else row
                own = self._embedding(own, pooling, skipped) if pooling else np.atleast_2d(own)
                values[index], others[index] = own, more
        key = "embedding" if pooling else "states"
        predictions = [{key: value} for value in values[:count]]
        for prediction, second in zip(predictions, values[count:], strict=False):
            prediction[f"pair_{key}"] = second
            if pooling:
                prediction["similarity"] = _cosine(prediction[key], second)
        if examples.pairs:
            others = [of_several_rows(others[index::count]) for index in range(count)]
        predictions = [own | more for own, more in zip(predictions, others, strict=True)]
        return runner.with_token_counts(predictions, [len(row.ids) for row in rows], cut)

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        if "similarity" in prediction:
            yield f"similarity {prediction['similarity']:.3f}"
        else:
            yield summary(prediction.get("embedding", prediction.get("states")))

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        if not examples.pairs:
            raise InputError(
                f"Embeddings are scored on pairs of texts, and {examples.source} has single ones.",
                "Give a table with the columns `sentence1`, `sentence2` and `score`.",
            )
        scores = []
        for label in given_labels(examples):
            try:
                scores.append(float((label_map or {}).get(label, label).replace(",", ".")))
            except ValueError:
                scores.append(math.nan)
            if not math.isfinite(scores[-1]):
                raise InputError(
                    f"The score {excerpt(label)} ({examples.label_places[label]}) is not a number.",
                    "Give each pair a number that rises with its similarity, or use --label-map.",
                )
        return scores

    def check_expected(self, expected: Sequence[Answer]) -> None:
        if min(expected) == max(expected):
            raise InputError(
                "All the pairs have one score, so they cannot be ranked.", "Give more."
            )

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        """An answer is a pair's similarity, and the first text's embedding in float16."""
        pooled = replace(examples, options={"pooling": True, **examples.options})
        return [
            [prediction.get("similarity"), pack(prediction["embedding"])]
            for prediction in self.predict(runner, pooled)
        ]

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        rows = stacked(zip(map(cls.as_expected, answers), expected, strict=True))
        return {"spearman": SampleScores(rows, _spearman)}

    @classmethod
    def agreement(cls, answers: Sequence[Answer], others: Sequence[Answer]) -> SampleScores:
        pairs = zip(answers, others, strict=True)
        return embedding_agreement(((unpack(a[1]), unpack(b[1])) for a, b in pairs), len(others))

    def decoded_outputs(self) -> dict[str, Kind]:
        return {self._embedding_output(): "embedding"}

    @staticmethod
    def as_expected(answer: Answer) -> Answer:
        return answer[0]

    def example_request(self) -> dict[str, Any] | None:
        return {"instances": [self.processor.example_instance()], "parameters": {"pooling": True}}

    def check_request(self, unused_keys: Sequence[str], options: Collection[str]) -> list[str]:
        embedding = self._embedding_output()
        if (
            EmbeddingOptions.model_fields.keys() & set(options)
            or embedding == self.info.main_output.name
        ):
            return []
        return [
            f"These are the tokens' states. For the model's own {embedding!r}, send "
            '"parameters": {"pooling": true}.'
        ]


def _cosine(first: NDArray[Any], second: NDArray[Any]) -> float:
    if first.shape != second.shape:
        return 0.0
    if np.array_equal(first, second):
        return 1.0
    return min(float(normalize(first) @ normalize(second)), 1.0)


def _spearman(rows: NDArray[Any]) -> float:
    first, second = (normalize(ranks - ranks.mean()) for ranks in map(_ranks, rows.T))
    return float(first @ second)


def _ranks(values: NDArray[Any]) -> NDArray[Any]:
    """Rank the values. Equal values share the mean of their ranks."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: NDArray[Any] = (np.cumsum(counts) - (counts - 1) / 2)[groups]
    return ranks
