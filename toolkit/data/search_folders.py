"""Recognizing a folder that holds queries and a corpus."""

from collections.abc import Sequence
from pathlib import Path

CORPUS_NAMES = ("corpus", "collection", "documents", "docs")
QUERIES_NAMES = ("queries", "topics")


def entries_named(folder: Path, names: Sequence[str]) -> list[Path]:
    """Return the files and folders that have one of these names, with any suffixes."""
    return sorted(path for name in names for end in ("", ".*") for path in folder.glob(name + end))


def holds_queries(path: Path) -> bool:
    return path.is_dir() and all(entries_named(path, own) for own in (CORPUS_NAMES, QUERIES_NAMES))
