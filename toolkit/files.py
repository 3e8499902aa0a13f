"""Where state is kept, and how to write it safely despite crashes and other processes."""

import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from toolkit import progress
from toolkit.errors import DISK_FULL_CODES, InputError, SystemFault, disk_full
from toolkit.home_folder import home as home

PACKAGE = Path(__file__).resolve().parent

# The lock of a temporary path, or the path itself. The group is the destination's name.
_TEMPORARY_NAME = r"\.(.+)\.[0-9a-f]{8}\.(?:partial-lock|partial)"
# A temporary path with no lock, as earlier releases made them, is abandoned after this long.
_ABANDONED_SECONDS = 24 * 3600


def shipped_folder(name: str) -> Path:
    """Locate `model_zoo` or `templates`: inside the package in a wheel, beside it in a checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def strict_json(value: object, indent: int | None = None) -> str:
    """Write `value` as JSON. NaN and infinity, which JSON lacks, become null."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        plain = json.loads(json.dumps(value), parse_constant=lambda _: None)
        return json.dumps(plain, indent=indent)


def value_digest(value: object) -> str:
    """Return the SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def size_on_disk(path: Path) -> int:
    if not path.is_dir() or path.is_symlink():
        return path.lstat().st_size
    return sum(
        Path(folder, name).lstat().st_size for folder, _, names in os.walk(path) for name in names
    )


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def mark_used(folder: Path) -> None:
    """Record the use of a Bundle in the store, as its folder's time of modification."""
    with suppress(OSError):
        if folder.parent.samefile(home() / "store"):
            os.utime(folder)


def check_parents(output: Path) -> None:
    """Raise an InputError if a file stands where a parent folder of `output` should be."""
    nearest = next((folder for folder in output.absolute().parents if folder.exists()), None)
    if nearest and not nearest.is_dir():
        raise InputError(f"{output} cannot be made, as {nearest} is a file.", "Name another path.")


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield a temporary path beside `destination`, and move it into place on success."""
    with _temporary_beside(destination) as temporary:
        yield temporary
        # A rename cannot replace a folder, nor put a folder in place of a file.
        if destination.exists() and (destination.is_dir() or temporary.is_dir()):
            destination.rename(temporary.with_suffix(".old"))
        temporary.replace(destination)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder in the home folder, for files as large as a model."""
    with _temporary_beside(home() / "scratch") as folder:
        folder.mkdir()
        yield folder


@contextmanager
def writing_to(place: Path) -> Iterator[None]:
    """Name `place` in the error for a full disk. A failed write does not say which file it was."""
    try:
        yield
    except OSError as error:
        is_unnamed = ".partial" in str(error.filename) or not error.filename
        if error.errno in DISK_FULL_CODES and is_unnamed:
            error.filename = str(place)
        raise
    except SystemFault as error:
        if error.message == disk_full().message:
            raise disk_full(place) from error
        raise


@contextmanager
def _temporary_beside(destination: Path) -> Iterator[Path]:
    """Yield an unused path. It is removed afterwards, or by the next writer after a kill."""
    temporary = destination.with_name(f".{destination.name}.{secrets.token_hex(4)}.partial")
    with writing_to(destination), ExitStack() as stack:
        destination.parent.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(destination.parent)
        try:
            lock = stack.enter_context(temporary.with_suffix(".partial-lock").open("xb"))
            # The file has a size only once it is locked, which some file systems cannot do.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
                lock.truncate(1)
            yield temporary
        finally:
            _clean_up(temporary, destination)


def _clean_up(temporary: Path, destination: Path) -> None:
    old = temporary.with_suffix(".old")
    if old.exists() and not destination.exists():
        old.rename(destination)
    for path in (temporary, old, temporary.with_suffix(".partial-lock")):
        remove(path)


def _remove_leftovers(folder: Path) -> None:
    """Remove the temporary paths in `folder` whose writers have died."""
    names = os.listdir(folder) if os.access(folder, os.R_OK) else []  # noqa: PTH208  (it is faster)
    for name in names:
        if ".partial" in name and (found := re.fullmatch(_TEMPORARY_NAME, name)):
            # It may be another user's, or another process may be removing it too.
            with suppress(OSError):
                if _is_abandoned(folder / name):
                    _clean_up((folder / name).with_suffix(".partial"), folder / found[1])


def _is_abandoned(path: Path) -> bool:
    lock_file = path.with_suffix(".partial-lock")
    if not lock_file.exists():
        return time.time() - path.lstat().st_mtime > _ABANDONED_SECONDS
    with lock_file.open("r+b") as lock:
        was_locked = bool(lock.read(1))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return was_locked


def write_atomically(path: Path, content: str | bytes) -> None:
    with staged(path) as temporary, temporary.open("wb") as stream:
        stream.write(content.encode() if isinstance(content, str) else content)
        stream.flush()
        os.fsync(stream.fileno())


@contextmanager
def locked(name: str, waiting_for: str) -> Iterator[None]:
    """Hold the lock `name` against other processes. The system frees it if this one dies."""
    from filelock import FileLock, Timeout

    folder = home() / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / f"{name}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        with progress.step(f"Waiting for another toolkit process that is {waiting_for}"):
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def using_home() -> Iterator[None]:
    """Keep `toolkit clean` from deleting what this process works with. Any number may hold it."""
    with ExitStack() as stack:
        # A home that cannot be written cannot be cleaned either.
        with suppress(OSError):
            fcntl.flock(stack.enter_context(_usage_lock()), fcntl.LOCK_SH)
        yield


@contextmanager
def owning_home() -> Iterator[None]:
    """Hold the home folder exclusively, or fail at once if another process is using it."""
    with _usage_lock() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SystemFault(
                f"Another toolkit process is using {home()}.", "Try again when it has finished."
            ) from None
        yield


def _usage_lock() -> BinaryIO:
    (home() / "locks").mkdir(parents=True, exist_ok=True)
    return (home() / "locks" / "home.lock").open("ab")


def has_passed(check: object) -> bool:
    """Return whether the check that this JSON value describes was recorded as passed."""
    return _check_file(check).exists()


def finding(check: object) -> Any:
    """Return the value that `record_pass` stored for `check`, or None."""
    try:
        return json.loads(_check_file(check).read_bytes())["found"]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def record_pass(check: object, found: object = None) -> None:
    """Remember that `check` passed, and what it found, so that it need not run again."""
    # Where this cannot be written, the check just runs again next time.
    with suppress(OSError):
        write_atomically(_check_file(check), json.dumps({"check": check, "found": found}))


def _check_file(check: object) -> Path:
    return home() / "checks" / value_digest(check)
