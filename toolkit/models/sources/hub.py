"""Downloads from the Hugging Face Hub, kept under TOOLKIT_HOME."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.errors import InputError, SystemFault, ToolkitError, explain, first_words
from toolkit.files import file_digest, home, locked, remove, value_digest

# The files that loading a model needs. None of them is code or a pickle.
CHECKPOINT_PATTERNS = ("*.json", "*.txt", "*.model", "model*.safetensors")


def download_pinned(repository: str, revision: str, checksums: Mapping[str, str]) -> Path:
    """Return a folder with these files, each verified. Cached files need no network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _downloading(repository) as options:
        cache = options["cache_dir"]
        if not all(try_to_load_from_cache(repository, name, cache, revision) for name in checksums):
            _fail_fast_offline(repository, next(iter(checksums)), revision)
        for name, checksum in checksums.items():
            path = Path(hf_hub_download(repository, name, revision=revision, **options))
            if file_digest(path) != checksum:
                remove(path.resolve())
                remove(path)
                path = Path(hf_hub_download(repository, name, revision=revision, **options))
                if file_digest(path) != checksum:
                    raise SystemFault(
                        f"{name} of {repository} does not match the zoo's checksum.",
                        "A proxy or mirror may have changed it. Check HF_ENDPOINT, and try again.",
                    )
    return path.parents[name.count("/")]


def download_checkpoint(repository: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    """Return a snapshot folder, named by its commit. Offline, it is the last one downloaded."""
    from huggingface_hub import snapshot_download

    with _downloading(repository) as options:
        deeper = "*/" * max(pattern.count("/") for pattern in patterns) + "*/*"
        options |= {"allow_patterns": list(patterns), "ignore_patterns": [deeper], "max_workers": 1}
        return Path(snapshot_download(repository, revision=revision, **options))


def _fail_fast_offline(repository: str, name: str, revision: str) -> None:
    """Raise at once if the Hub is unreachable. A download would retry for half a minute."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
    except Exception as error:
        # The HTTP library differs between releases, so the error is known by its name.
        # Other errors are left to the download, whose retries may get past them.
        if type(error).__name__ == "ConnectError":
            raise


@contextmanager
def _downloading(repository: str) -> Iterator[dict[str, Any]]:
    """Lock, report and explain a download. Yield the options for huggingface_hub's functions."""
    # The library logs every retry, and its warnings repeat the error that follows them.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    cache = home() / "downloads"
    with (
        locked(f"download-{value_digest(repository)[:16]}", f"downloading {repository}"),
        progress.step(f"Fetching {repository}") as advance,
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            yield {"cache_dir": cache, "tqdm_class": _progress_bar(advance)}
        except Exception as error:
            raise _download_error(repository, error) from error
        for leftover in cache.glob(f"models--{repository.replace('/', '--')}/blobs/*.incomplete"):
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
