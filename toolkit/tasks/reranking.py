"""Reranking: scoring how relevant documents are to a query, with a cross-encoder."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, NotRequired

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from toolkit.bundle.cascade import EXCERPT_STAGE, LAST_STAGE, Rescoring
from toolkit.data import Columns, Examples, Feed, feed_texts
from toolkit.data.corpora import documents_in
from toolkit.data.queries import grouped_by_query, has_grades, shares_queries
from toolkit.errors import InputError
from toolkit.processors.runner import BatchRunner
from toolkit.processors.text import TextProcessor
from toolkit.processors.tokenization import span_of
from toolkit.tasks.common.call_forms import Keywords
from toolkit.tasks.common.classifier import Classification
from toolkit.tasks.common.excerpts import excerpts
from toolkit.tasks.common.pooling_files import SETTINGS_FILE, read_json
from toolkit.tasks.common.retrieval import GRADE_NAMES, QUERY_PAIRS, Retrieval, SearchTask, ranked
from toolkit.tasks.common.task import Answer, Prediction, RunningModel
from toolkit.tasks.text_classification import (
    ClassifierOptions,
    SequenceHead,
    TextClassification,
    TextClassificationCalls,
)

_TYPICAL_CANDIDATES = 4
_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid"}
# CrossEncoder leaves this name in its own file. Earlier versions left a key in config.json.
_SAVED_AS = "CrossEncoder"
_SETTINGS_KEY, _OLD_ACTIVATION_KEY = "sentence_transformers", "sbert_ce_default_activation_function"


class _Options(ClassifierOptions):
    # With a query, each input is a document, and `run` keeps the `top_k` best.
    query: str | None = None
    top_k: PositiveInt | None = None
    max_document_tokens: PositiveInt | None = None
    # The fewest of a query's documents that a cascade scores in full.
    min_rescored: PositiveInt | None = None

    @property
    def wanted(self) -> int:
        return max(self.top_k or 0, self.min_rescored or 0)


class Relevance(Classification):
    """A pair's `score`, with a classifier's other keys. A ranked document has `corpus_id`."""

    # The document's position among the inputs, from 0.
    corpus_id: NotRequired[int]


class _Head(SequenceHead):
    def fits(self, checkpoint: Path, architecture: str, config: Mapping[str, Any]) -> bool:
        is_cross_encoder = _SETTINGS_KEY in config or _OLD_ACTIVATION_KEY in config
        with suppress(ValueError, AttributeError):
            is_cross_encoder |= read_json(checkpoint / SETTINGS_FILE).get("model_type") == _SAVED_AS
        has_one_score = len(config.get("id2label") or ()) == 1 or config.get("num_labels") == 1
        return is_cross_encoder and has_one_score and self.is_trained_for(architecture, config)

    def describe(self, checkpoint: Path, folder: Path, config: Any) -> dict[str, Any]:
        if config.num_labels != 1:
            raise InputError(
                f"The model has {config.num_labels} classes, and a reranker gives one score.",
                "Choose a model for reranking, such as ms-marco-minilm.",
            )
        settings = read_json(checkpoint / SETTINGS_FILE)
        if (settings.get("prompts") or {}).get(settings.get("default_prompt_name")):
            raise InputError(
                "The model has a default prompt, which toolkit does not give to a reranker.",
                f"Remove default_prompt_name from {SETTINGS_FILE}, and put it in the query.",
            )
        path = (
            settings.get("activation_fn")
            or (getattr(config, _SETTINGS_KEY, None) or {}).get("activation_fn")
            or getattr(config, _OLD_ACTIVATION_KEY, None)
        )
        if (name := (path or "Sigmoid").rsplit(".", 1)[-1]) not in _ACTIVATIONS:
            raise ValueError(f"its scores go through {name}, which toolkit does not have.")
        activations = {"logits": name.lower()}
        return super().describe(checkpoint, folder, config) | {"activations": activations}


class _Processor(TextProcessor):
    label_names = GRADE_NAMES
    pair_names = (*QUERY_PAIRS, ("question", "answer"), ("question", "passage"))
    sample_pair = "What is the film like?"

    @classmethod
    def from_memory(cls, source: Any, columns: Columns, options: Mapping[str, Any]) -> Feed:
        if options.get("query") is None:
            return super().from_memory(source, columns, options)
        # A cascade compares the documents of one chunk, so even the first has the full size.
        return feed_texts(source, columns.with_pair_names(cls.pair_names))

    def sample_record(self, text: str) -> dict[str, str]:
        return {"query": self.sample_pair, "document": text}

    def example_instance(self) -> Any:
        return {"query": "Who wrote it?", "document": "Ada Lovelace wrote the note."}


class _CallForms(TextClassificationCalls):
    default_model = "ms-marco-minilm"

    def predict(self, pipeline: Callable[..., Any], inputs: Any, options: Keywords) -> Any:
        """Return the scores as CrossEncoder does: an array, or a number for a single pair."""
        is_pair = isinstance(inputs, list | tuple) and list(map(type, inputs)) == [str, str]
        is_single = is_pair or _Processor.is_one_input(inputs)
        found = pipeline([inputs] if is_single else inputs, **_from_cross_encoder(options))
        scores = np.array([np.nan if own is None else own["score"] for own in found], np.float32)
        return scores[0] if is_single else scores

    def rank(
        self, pipeline: Callable[..., Any], query: str, documents: Sequence[str], options: Keywords
    ) -> list[dict[str, Any]]:
        if isinstance(documents, str):
            raise InputError("The documents are one text, not a list.", "Put it in a list.")
        found = pipeline(list(documents), **_from_cross_encoder(options), query=query)
        results = [
            {"corpus_id": at, "score": float(np.float32(own["score"]))}
            | ({"stage": own["stage"]} if "stage" in own else {})
            for at, own in enumerate(found)
            if own is not None
        ]
        return sorted(results, key=lambda own: -own["score"])


def _from_cross_encoder(options: Keywords) -> Keywords:
    """Translate the options of CrossEncoder's methods into a pipeline's."""
    found = dict(options)
    if found.pop("show_progress_bar", None):
        found["progress"] = True
    if (activation := found.pop("activation_fn", None)) is not None:
        name = type(activation).__name__
        found["function_to_apply"] = _ACTIVATIONS.get(name, name)
    if found.pop("convert_to_tensor", False) or not found.pop("convert_to_numpy", True):
        raise InputError("The scores come as a NumPy array.", "Convert them afterwards.")
    return found


class _Reordering(Retrieval):
    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        # A sigmoid would round the best documents' scores to the same number.
        raw = replace(examples, options={**examples.options, "function_to_apply": "none"})
        return [own["score"] for own in self.predict(runner, raw)]

    def answers_from(self, model: RunningModel, examples: Examples) -> list[Answer]:
        assert examples.candidates
        advance = model.advancing(len(examples) / sum(map(len, examples.candidates)))
        answers: list[Answer] = []
        for names, call in zip(examples.candidates, self.timed_calls(examples), strict=True):
            # A cascade's rows do not match another model's. Its first ones show the outputs' kinds.
            scores = model.answers(call, advance, not (self.info.rescoring and answers))
            answers.append(ranked(dict(zip(names, scores, strict=True))))
        return answers

    def timed_calls(self, examples: Examples) -> list[Examples]:
        """Return a call for each query, with its documents."""
        corpus, candidates = examples.corpus, examples.candidates
        assert corpus and candidates
        texts = dict(documents_in(corpus, set(chain(*candidates))))
        return [
            Examples(
                examples.source,
                tuple(texts[name] for name in names),
                corpus=corpus,
                options={**examples.options, "query": query},
            )
            for query, names in zip(examples.inputs, candidates, strict=True)
        ]


class Reranking(SearchTask, TextClassification):
    name = "reranking"
    processor_type = _Processor
    output = Relevance
    head = _Head()
    call_forms = _CallForms()
    options = _classifier_options = _Options
    has_cascades = False
    retrieval_type: ClassVar[type[Retrieval]] = _Reordering
    reranks = True

    def check(self) -> None:
        if not self._is_single_score:
            raise self.wrong_output(self.info.main_output.name, "one score for each pair")

    def class_scores(
        self, output: NDArray[Any], activation: str | None = None
    ) -> NDArray[np.float64]:
        return super().class_scores(output, activation)[:, -1:]

    @classmethod
    def table_chunks(cls, path: Path, columns: Columns) -> Iterable[Examples]:
        pairs = cls.processor_type.read(path, columns)
        # Other pairs have no ranking to judge, and are scored by their agreement.
        can_rank = pairs.pairs and shares_queries(pairs) and has_grades(pairs)
        return Feed.of(grouped_by_query(pairs) if can_rank else pairs).chunks

    @classmethod
    def typical_inputs(cls, queries: Examples) -> Examples:
        """Pair each query with a few of its candidates, from the best to the worst."""
        assert queries.corpus and queries.candidates
        chosen = [
            (query, name)
            for query, names in zip(queries.inputs, queries.candidates, strict=True)
            for name in names[:: -(-len(names) // _TYPICAL_CANDIDATES)]
        ]
        texts = dict(documents_in(queries.corpus, {name for _, name in chosen}))
        firsts, seconds = zip(*((query, texts[name]) for query, name in chosen), strict=True)
        return Examples(queries.source, firsts, seconds, options=queries.options)

    @classmethod
    def check_examples(cls, examples: Examples) -> None:
        has_query = _Options.of(examples.options).query is not None
        if has_query and examples.pairs:
            raise InputError(
                f"{examples.source} has its own queries.", "Leave out --query, or give documents."
            )
        if not (has_query or examples.pairs):
            raise InputError(
                "A reranker needs a query beside each document.",
                "Give --query, or pairs such as a table with the columns `query` and `document`.",
            )

    def predict_part(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        self.check_examples(examples)
        options = _Options.of(examples.options)
        queries, documents = examples.inputs, examples.pairs or examples.inputs
        if options.query is not None:
            queries = (options.query,) * len(examples)
        if options.max_document_tokens:
            documents = self._shortened(documents, options.max_document_tokens)
        pairs = replace(examples, inputs=queries, pairs=documents)
        if options.query is None:
            return super().predict_part(runner, pairs)
        rescoring = self.info.rescoring
        if rescoring and len(pairs) > max(rescoring.count, options.wanted):
            found = self._in_two_stages(runner, pairs, rescoring)
        else:
            found = super().predict_part(runner, pairs)
        for own in found:
            if rescoring:
                own.setdefault("stage", LAST_STAGE)
            # `finish_run` numbers the documents, once it has those of every chunk.
            own["corpus_id"] = None
        return found

    def _in_two_stages(
        self, runner: BatchRunner, pairs: Examples, rescoring: Rescoring
    ) -> list[Prediction]:
        """Score an excerpt of every document for one query, and then the best documents in full."""
        options, encoder = _Options.of(pairs.options), self.processor.encoder
        rows, cut = self._rows(runner, pairs, options)
        (probe,) = encoder.encode(encoder.starts(pairs.inputs[:1], encoder.max_length), ["a"])
        span = span_of(probe, 1)
        with runner.stage("preprocessing"):
            short = excerpts(rows, span.start, len(probe.ids) - span.stop, rescoring.tokens)
        long = {index for index, row in enumerate(rows) if row is not short[index]}
        found = self._classified(runner, short, len(rows), options)
        scores = np.array([own["score"] for own in found])
        count = max(rescoring.count_among(len(rows)), options.wanted)
        best = [at for at in np.argsort(-scores, kind="stable")[:count].tolist() if at in long]
        for index in long:
            found[index]["stage"] = EXCERPT_STAGE
        exact = self._classified(runner, [rows[index] for index in best], 0, options)
        for index, own in zip(best, exact, strict=True):
            found[index] = own
        return runner.with_token_counts(found, [len(row.ids) for row in rows], cut)

    def _shortened(self, texts: Sequence[str], tokens: int) -> tuple[str, ...]:
        encoder = self.processor.encoder
        starts = encoder.starts(texts, encoder.limit(tokens))
        encodings = encoder.encode(starts, offsets=True, add_special_tokens=False)
        return tuple(
            text[: own.offsets[tokens - 1][1]] if len(own) > tokens else text
            for text, own in zip(starts, encodings, strict=True)
        )

    @classmethod
    def finish_run(
        cls, chunks: Iterable[list[Prediction]], options: Mapping[str, Any]
    ) -> Iterator[list[Prediction]]:
        asked = _Options.of(options)
        if asked.query is None:
            yield from chunks
            return

        def numbered() -> Iterator[Prediction]:
            for position, row in enumerate(chain.from_iterable(chunks)):
                for key in {"index", "label", "top"}.difference(getattr(row, "kept", ())):
                    row.pop(key, None)
                row["corpus_id"] = position
                yield row

        def rank(row: Prediction) -> float:
            return np.inf if row["score"] is None else float(-row["score"])

        rows, count = numbered(), asked.top_k
        yield heapq.nsmallest(count, rows, key=rank) if count else sorted(rows, key=rank)

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        place = f", document {prediction['corpus_id']}" if "corpus_id" in prediction else ""
        stage = f", stage {prediction['stage']}" if "stage" in prediction else ""
        yield f"score {prediction['score']:.4f}{place}{stage}"
