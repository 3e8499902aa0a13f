"""Reading queries with their corpus and judgments: BEIR's layout, TREC's files, or pairs."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from toolkit import progress
from toolkit.data.corpora import documents_in, keep_corpus, read_documents
from toolkit.data.examples import Examples
from toolkit.data.labels import given_labels
from toolkit.data.numbers import to_number
from toolkit.data.qrels import Judgments, read_qrels, read_run
from toolkit.data.search_folders import CORPUS_NAMES, QUERIES_NAMES, entries_named
from toolkit.data.text_files import excerpt
from toolkit.data.unused_names import listed
from toolkit.errors import InputError, plural

_DEFAULT_DEPTH = 100
# For scoring and for calibrating, the splits to look for in turn.
_SPLITS = {"test": ("test",), "train": ("train", "dev", "validation", "test")}


@dataclass(frozen=True)
class QueryOptions:
    """Which judgments to score by, and which documents each query is compared with."""

    split: str | None = None
    qrels: Path | None = None
    candidates: Path | None = None
    depth: int | None = None


def with_query_options(
    task_options: Mapping[str, object] | None,
    split: str | None,
    qrels: str | Path | None,
    candidates: str | Path | None,
    depth: int | None,
) -> dict[str, object]:
    """Add to a task's options those of QueryOptions that the user gave."""
    given = {"split": split, "qrels": qrels, "candidates": candidates, "depth": depth}
    return {**(task_options or {}), **{k: v for k, v in given.items() if v is not None}}


def read_queries(folder: Path, options: QueryOptions, usual_split: str, reranks: bool) -> Examples:
    """Read a folder's queries. Each one's label is the JSON of its documents' grades.

    If the model `reranks`, or `options` ask for it, each query gets candidates too.
    """
    queries = dict(read_documents(_only(folder, QUERIES_NAMES)))
    judgments = None
    if file := _qrels_file(folder, options, usual_split):
        judgments = read_qrels(file)
        _check_known(judgments, queries, file, "queries", folder)
        queries = {name: text for name, text in queries.items() if name in judgments}
    run = read_run(options.candidates) if options.candidates else None
    corpus = keep_corpus(read_documents(_only(folder, CORPUS_NAMES)))
    ids = {name for name, _ in documents_in(corpus)}
    if file and judgments:
        _check_judged_documents(judgments, ids, file)

    candidates = None
    if options.candidates and run:
        queries = _with_candidates(queries, run, options.candidates)
        candidates = tuple(tuple(run[name][: options.depth]) for name in queries)
        named = (name for own in candidates for name in own)
        _check_known(named, dict.fromkeys(ids), options.candidates, "documents", folder)
    elif reranks or options.depth:
        candidates = best_by_bm25(list(queries.values()), corpus, options.depth or _DEFAULT_DEPTH)
    if candidates:
        corpus = keep_corpus(documents_in(corpus, {name for own in candidates for name in own}))
    return Examples(
        folder,
        tuple(queries.values()),
        labels=tuple(json.dumps(judgments[name]) for name in queries) if judgments else None,
        corpus=corpus,
        candidates=candidates,
        why_unlabelled=(f"{folder} has no relevance judgments.", "Name them with --qrels."),
    )


def _only(folder: Path, names: Sequence[str]) -> Path:
    first, *others = entries_named(folder, names)
    if others:
        raise InputError(f"{folder} has both {first.name} and {others[0].name}.", "Keep only one.")
    return first


def _qrels_file(folder: Path, options: QueryOptions, usual_split: str) -> Path | None:
    if options.qrels:
        if options.split:
            raise InputError("--qrels and --split both name the judgments.", "Give only one.")
        return options.qrels
    files = [
        path
        for path in sorted([*folder.glob("qrels/*"), *folder.glob("*qrels*")])
        if path.is_file() and not path.name.startswith(".")
    ]
    wanted, named = options.split or usual_split, []
    for split in [wanted] if options.split else _SPLITS[usual_split]:
        if named := [
            own for own in files if split in re.split(r"[._-]", own.name) or split == own.stem
        ]:
            break
    if usual_split == "train" and not options.split and split == "test" and named:
        progress.warn(f"{folder} has only test queries. A score on them will now be flattered.")
    if len(named) == 1 or (not options.split and len(files) < 2):
        return next(iter(named or files), None)
    found = listed(path.relative_to(folder).as_posix() for path in files) or "no qrels at all"
    raise InputError(
        f"{folder} has {'several files' if named else 'no file'} for the split {wanted!r}. It has "
        f"{found}.",
        "Choose with --split, or name a file with --qrels.",
    )


def _check_known(
    names: Iterable[str], known: Mapping[str, object], file: Path, what: str, folder: Path
) -> None:
    if missing := [name for name in dict.fromkeys(names) if name not in known]:
        raise InputError(
            f"{file} names {what} that {folder} does not have: {listed(missing)}.",
            "Check that the files belong together.",
        )


def _check_judged_documents(judgments: Judgments, ids: set[str], file: Path) -> None:
    relevant = {name for own in judgments.values() for name, grade in own.items() if grade > 0}
    if not relevant & ids:
        raise InputError(
            f"{file} calls none of the corpus's documents relevant.",
            "Check that the files belong together, and that a grade above 0 means relevant.",
        )
    if missing := sorted(relevant - ids):
        progress.warn(
            f"The corpus lacks relevant documents of {file}, which no model can then find: "
            f"{listed(missing)}."
        )


def _with_candidates(
    queries: dict[str, str], run: Mapping[str, object], file: Path
) -> dict[str, str]:
    kept = {name: text for name, text in queries.items() if name in run}
    if not kept:
        raise InputError(f"{file} has none of the queries.", "Check it, and check --split.")
    if len(kept) < len(queries):
        progress.warn(
            f"{file} has candidates for {len(kept):,} of the {len(queries):,} queries. The others "
            "are not scored."
        )
    return kept


def best_by_bm25(queries: list[str], corpus: Path, depth: int) -> tuple[tuple[str, ...], ...]:
    """Return the ids of each query's best documents, best first."""
    import bm25s

    with progress.step("Finding each query's candidates with BM25"):
        ids, texts = zip(*documents_in(corpus), strict=True)
        index, tokens = bm25s.BM25(), bm25s.tokenize(list(texts), show_progress=False)
        if not any(tokens.ids):
            raise InputError("BM25 finds no words in the corpus.", "Give --candidates.")
        index.index(tokens, show_progress=False)
        words = bm25s.tokenize(queries, return_ids=False, show_progress=False)
        rows, scores = index.retrieve(words, k=min(depth, len(ids)), show_progress=False)
    if unmatched := int((scores.max(axis=1) <= 0).sum()):
        progress.warn(
            f"For {unmatched:,} of {len(queries):,} queries, BM25 finds no document that shares a "
            "word, so their candidates are arbitrary. It needs spaces between words; --candidates "
            "takes a run from your own search."
        )
    return tuple(tuple(ids[row] for row in own) for own in rows)


def shares_queries(pairs: Examples) -> bool:
    """Whether most of the different pairs have a query that another one has too."""
    counts = Counter(query for query, _ in set(zip(pairs.inputs, pairs.pairs or (), strict=True)))
    return 2 * sum(count == 1 for count in counts.values()) < counts.total()


def has_grades(pairs: Examples) -> bool:
    """Whether the labels, if there are any, are mostly numbers."""
    labels = pairs.labels or ()
    return 2 * sum(_grade(label) is not None for label in labels) >= len(labels)


def _grade(label: str) -> float | None:
    grade = to_number(label.replace(",", "."))
    return grade if grade is not None and math.isfinite(grade) else None


def grouped_by_query(pairs: Examples) -> Examples:
    """Turn pairs of a query and a document into queries, whose candidates are their documents.

    If most queries have only one, each is searched among the documents of all.
    """
    labels = given_labels(pairs) if pairs.labels else ("0",) * len(pairs)
    ids: dict[str, str] = {}
    judgments: Judgments = defaultdict(dict)
    for query, document, label in zip(pairs.inputs, pairs.pairs or (), labels, strict=True):
        if (grade := _grade(label)) is None:
            raise InputError(
                f"The label {excerpt(label)} ({pairs.label_places[label]}) is not a number.",
                "Give each pair 0 or 1, or a grade that rises with its relevance.",
            )
        name = ids.setdefault(document, str(len(ids)))
        if judgments[query].setdefault(name, grade) != grade:
            raise InputError(
                f"{pairs.source} gives the query {excerpt(query)} and the document "
                f"{excerpt(document)} two different labels.",
                "Delete one of the two rows.",
            )
    lone = [query for query, own in judgments.items() if len(own) == 1]
    has_candidates = 2 * len(lone) < sum(map(len, judgments.values()))
    if lone and has_candidates:
        progress.warn(
            f"Leaving out {plural(len(lone), 'pair')} of {pairs.source} whose query has no other "
            "document to rank."
        )
        judgments = {query: own for query, own in judgments.items() if len(own) > 1}
    return Examples(
        pairs.source,
        tuple(judgments),
        labels=pairs.labels and tuple(map(json.dumps, judgments.values())),
        corpus=keep_corpus((name, text) for text, name in ids.items()),
        candidates=tuple(map(tuple, judgments.values())) if has_candidates else None,
        why_unlabelled=pairs.why_unlabelled,
    )
