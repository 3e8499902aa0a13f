"""Finding and downloading files on the Hugging Face Hub. A cached file is never fetched again."""

import json
import logging
import queue
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.errors import InputError, SystemFault, ToolkitError, explain, first_words
from toolkit.files import file_digest, locked, remove, value_digest, write_atomically
from toolkit.models.sources import hub_caches
from toolkit.models.sources.hub_caches import COMMIT, WEIGHTS_SUFFIXES, folder_in, own_cache

# The files that loading a model needs. None of them is code or a pickle.
SETTINGS_PATTERNS = ("*.json", "*.txt", "*.model")
WEIGHTS_PATTERNS = ("model*.safetensors",)
CHECKPOINT_PATTERNS = (*SETTINGS_PATTERNS, *WEIGHTS_PATTERNS)

# The seconds that the Hub has to say which commit a revision is, if a model is cached and if not.
_WAIT_IF_CACHED, _WAIT = 1.5, 20.0


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, and the names of its files."""

    repository: str
    revision: str
    commit: str
    files: tuple[str, ...]
    # Whether this comes from a cache, without an answer from the Hub.
    is_from_cache: bool = False

    @property
    def folder(self) -> Path:
        return folder_in(own_cache(), self.repository) / "snapshots" / self.commit

    def matching(self, patterns: Iterable[str]) -> list[str]:
        return [
            name
            for pattern in patterns
            for name in self.files
            if name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)
        ]

    def fetch(self, names: Sequence[str]) -> Path:
        """Return a folder that has these files. Fetch weights last: they mark a model as cached."""
        if missing := hub_caches.link_cached(self.repository, self.commit, names):
            with _downloading(self.repository) as download:
                if self.is_from_cache:
                    _fail_fast_offline(self.repository, missing[0], self.commit)
                hub_caches.link_blobs(self.repository)
                for name in missing:
                    # Another process may have fetched it while this one waited for the lock.
                    if hub_caches.link_cached(self.repository, self.commit, [name]):
                        download(name, revision=self.commit, cache_dir=hub_caches.download_cache())
                hub_caches.link_cached(self.repository, self.commit, missing)
        if not self.is_from_cache and any(name.endswith(WEIGHTS_SUFFIXES) for name in names):
            write_atomically(_listing(self.repository, self.commit), json.dumps(self.files))
            hub_caches.record_commit(self.repository, self.revision, self.commit)
        return self.folder


def find_snapshot(repository: str, revision: str | None, wait: float = _WAIT) -> Snapshot:
    """Ask the Hub what a revision holds. If it does not answer promptly, a cached one serves."""
    revision = revision or "main"
    commit = hub_caches.cached_commit(repository, revision)
    listing = _listing(repository, commit) if commit else None
    listed = json.loads(listing.read_bytes()) if listing and listing.is_file() else []
    if listed and commit == revision:
        return Snapshot(repository, revision, revision, tuple(listed), is_from_cache=True)
    try:
        return _ask_hub(repository, revision, _WAIT_IF_CACHED if commit else wait)
    except Exception as error:
        if not commit:
            raise _download_error(repository, error) from error
    # Weights that are not cached stay in the list, so that others are not taken in their place.
    weights = (name for name in listed if name.endswith(WEIGHTS_SUFFIXES))
    files = tuple(sorted({*hub_caches.cached_files(repository, commit), *weights}))
    return Snapshot(repository, revision, commit, files, is_from_cache=True)


def download_pinned(repository: str, revision: str, checksums: Mapping[str, str]) -> Path:
    """Return a folder with these files, each verified. Cached files need no network."""
    if COMMIT.fullmatch(revision):
        snapshot = Snapshot(repository, revision, revision, tuple(checksums), is_from_cache=True)
    else:
        snapshot = find_snapshot(repository, revision)
    folder = snapshot.fetch(list(checksums))
    for name, checksum in checksums.items():
        if file_digest(folder / name) == checksum:
            continue
        with _downloading(repository) as download:
            # This may be a link into the user's cache, whose file stays as it is.
            remove(folder / name)
            download(name, revision=snapshot.commit, cache_dir=own_cache(), force_download=True)
        if file_digest(folder / name) != checksum:
            raise SystemFault(
                f"{name} of {repository} does not match the zoo's checksum.",
                "A proxy or mirror may have changed it. Check HF_ENDPOINT, and try again.",
            )
    return folder


def _listing(repository: str, commit: str) -> Path:
    return folder_in(own_cache(), repository) / f"files-{commit}.json"


def _ask_hub(repository: str, revision: str, wait: float) -> Snapshot:
    from huggingface_hub import model_info

    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers.put(model_info(repository, revision=revision, timeout=wait))
        except Exception as error:
            answers.put(error)

    # The client's own timeout does not cover looking up the host's name.
    threading.Thread(target=ask, daemon=True).start()
    try:
        answer = answers.get(timeout=wait)
    except queue.Empty:
        raise TimeoutError(f"the Hub did not answer within {wait:g} seconds.") from None
    if isinstance(answer, Exception):
        raise answer
    if not COMMIT.fullmatch(answer.sha or ""):
        raise ValueError("the Hub's answer names no commit.")
    names = (file.rfilename for file in answer.siblings or ())
    files = tuple(name for name in names if not {"", ".."} & set(name.split("/")))
    return Snapshot(repository, revision, answer.sha, files)


def _fail_fast_offline(repository: str, name: str, revision: str) -> None:
    """Raise at once if the Hub is unreachable. A download would retry for half a minute."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(repository, name, revision=revision), timeout=_WAIT)
    except Exception as error:
        # The HTTP library differs between releases, so the error is known by its name.
        # Other errors are left to the download, whose retries may get past them.
        if type(error).__name__ in ("ConnectError", "ConnectTimeout", "ReadTimeout"):
            raise


@contextmanager
def _downloading(repository: str) -> Iterator[Callable[..., object]]:
    """Lock, report and explain downloads. Yield `hf_hub_download` for this repository."""
    from huggingface_hub import hf_hub_download

    # The library logs every retry, and its warnings repeat the error that follows them.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    with (
        locked(f"download-{value_digest(repository)[:16]}", f"downloading {repository}"),
        progress.step(f"Fetching {repository}") as advance,
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            yield partial(hf_hub_download, repository, tqdm_class=_progress_bar(advance))
        except Exception as error:
            raise _download_error(repository, error) from error
        for leftover in folder_in(own_cache(), repository).glob("blobs/*.incomplete"):
            remove(leftover)


def _progress_bar(advance: progress.Advance) -> type:
    """Return a tqdm class that draws nothing, and reports the downloaded bytes to `advance`."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._counts_bytes = kwargs.get("unit") == "B"
            kwargs.pop("name", None)
            super().__init__(*args, **{**kwargs, "disable": True})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self._counts_bytes and self.total:
                advance(0, f"{self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB")

    return Bar


def _download_error(repository: str, error: Exception) -> ToolkitError:
    from huggingface_hub import errors

    if not isinstance(error, ConnectionError | TimeoutError) and (known := explain(error)):
        return known
    causes = (error, error.__cause__)
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if isinstance(error, errors.HFValidationError) or statuses & {401, 403, 404}:
        return InputError(
            f"The Hugging Face Hub has no {repository!r} at that revision, or does not let you "
            "read it.",
            "Check the name and --revision. A private or gated model needs HF_TOKEN, and a local "
            "one a path such as ./NAME.",
        )
    return SystemFault(
        f"{repository} could not be downloaded: {first_words(error.__cause__ or error)}",
        "Check the network, and HTTPS_PROXY, HF_ENDPOINT and HF_HUB_OFFLINE. Once it is fetched, a "
        "model works offline.",
    )
