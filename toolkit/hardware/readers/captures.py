"""Tell the kinds of capture apart by their content, and read them."""

import json
import os
import re
from importlib import import_module
from io import BytesIO
from pathlib import Path

from toolkit import progress
from toolkit.errors import InputError, suggest
from toolkit.hardware.identity import known_names, named_machine
from toolkit.hardware.machine import Machine
from toolkit.hardware.readers.linux import read_linux
from toolkit.hardware.readers.lscpu import json_fields, read_lscpu
from toolkit.hardware.readers.proc_cpuinfo import read_cpuinfo
from toolkit.hardware.readers.saved import read_saved
from toolkit.hardware.readers.text import decode, read_fields
from toolkit.hardware.readers.trees import MAX_FILE_BYTES, Archive, Folder, LinkedTree, capture_root

MAX_ARCHIVE_BYTES = 256 * 2**20

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_KINDS = (
    "A capture is /proc/cpuinfo text, the output of `LC_ALL=C lscpu`, a folder or .tar.gz that "
    "holds proc/ and sys/, a file from `toolkit detect --save`, or a name such as zen3."
)


def read_capture(capture: str) -> Machine:
    try:
        return _read(capture)
    except FileNotFoundError:
        if re.fullmatch(r"[\w -]+", capture):
            raise InputError(
                f"{capture!r} is neither a file nor a known microarchitecture.",
                suggest(capture, known_names()),
            ) from None
        raise InputError(f"The capture {capture!r} does not exist.", _KINDS) from None
    except OSError as error:
        raise InputError(
            f"Cannot read the capture {capture}: {error.strerror}.",
            "Check the path and its permissions.",
        ) from error
    except ValueError as error:
        raise InputError(f"Cannot read the capture {capture}: {error}.", _KINDS) from error
    except InputError as error:
        raise InputError(
            f"Cannot read the capture {capture}. {error.message}", error.hint
        ) from None


def _read(capture: str) -> Machine:
    if not capture:
        raise FileNotFoundError
    path = Path(os.path.expanduser(capture))  # noqa: PTH111 (Path's raises on an unknown user)
    # A file wins over a name, but a folder only if it is a capture: outputs get such names too.
    shadowed = capture_root(Folder(path)) is not None if path.is_dir() else path.exists()
    if not shadowed and (machine := named_machine(capture)):
        return machine
    if path.is_dir():
        return _read_tree(Folder(path))
    with path.open("rb") as stream:
        data = _unpack(stream.read(MAX_ARCHIVE_BYTES + 1))
    if data[257:262] == b"ustar":
        return _read_tree(Archive(data))
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is no archive and is larger than {MAX_FILE_BYTES >> 20} MiB")
    return _read_text(decode(data))


def _unpack(data: bytes) -> bytes:
    for magic, module in _COMPRESSIONS.items():
        if data.startswith(magic) and len(data) <= MAX_ARCHIVE_BYTES:
            opener = import_module(module).open
            try:
                with opener(BytesIO(data)) as stream:
                    data = stream.read(MAX_ARCHIVE_BYTES + 1)
            except MemoryError:
                raise
            except Exception as error:  # Each codec has error classes of its own.
                raise ValueError(f"the archive is damaged ({error})") from None
            break
    if len(data) > MAX_ARCHIVE_BYTES:
        raise ValueError(f"it holds more than {MAX_ARCHIVE_BYTES >> 20} MiB")
    return data


def _read_tree(tree: LinkedTree) -> Machine:
    root = capture_root(tree)
    if root is None:
        raise ValueError("its proc/cpuinfo is missing or empty")
    return read_linux(root)


def _read_text(text: str) -> Machine:
    if not text.strip():
        raise ValueError("it is empty")
    if start := re.search(r'^[ \t]*(\{)\s*["}]', text, re.M):
        try:
            document, _ = json.JSONDecoder().raw_decode(text, start.start(1))
            fields = list(json_fields(document.get("lscpu")))
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"its JSON is damaged ({error})") from None
        if not fields:
            return read_saved(document)
    else:
        fields = read_fields(text)
    machine = read_lscpu(fields) or read_cpuinfo(fields)
    if machine is None:
        raise ValueError("it does not describe a CPU")
    if not machine.features and machine.arch in ("x86_64", "aarch64"):
        progress.warn("The capture lists no CPU flags, so no features are assumed.")
    return machine
