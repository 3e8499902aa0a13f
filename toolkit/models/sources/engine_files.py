"""Importing a model that an engine's converter has made: a CTranslate2 folder or a GGUF file."""

from pathlib import Path

from toolkit.backends import BACKENDS
from toolkit.backends.engines.ctranslate2 import WEIGHTS_FILE
from toolkit.bundle import TOKENIZER_FILE, Bundle, Source
from toolkit.bundle.generation import ModelKind
from toolkit.convert.engines.descriptions import TASKS_BY_KIND
from toolkit.errors import InputError
from toolkit.execution.ready import run_job
from toolkit.files import file_digest
from toolkit.models.sources import hub
from toolkit.models.sources.engine_checkpoints import ENGINE_VERSION
from toolkit.models.store import making_models, stored

GGUF_SUFFIX = ".gguf"


def from_folder(source: Path, kind: ModelKind) -> Bundle:
    name, task = source.resolve().name, TASKS_BY_KIND[kind]
    if not (source / TOKENIZER_FILE).is_file():
        raise InputError(
            f"{source} has no {TOKENIZER_FILE}, so texts cannot be turned into its tokens.",
            "Copy that and tokenizer_config.json there, from the model that it was converted from.",
        )
    patterns = (WEIGHTS_FILE, "[!.]*.json", "*vocabulary.txt", "chat_template.jinja")
    files = sorted({path.absolute() for pattern in patterns for path in source.glob(pattern)})

    def make(folder: Path) -> Bundle:
        with making_models():
            from toolkit.convert.engines.folders import import_folder

        job = files, folder, name, kind, task
        return run_job(f"Importing {name}", BACKENDS["ctranslate2"], import_folder, *job)

    checksums = {path.name: file_digest(path) for path in files}
    return stored(name, ["engine folder", ENGINE_VERSION, name, task, checksums], make)


def gguf_at(path: Path) -> Path | None:
    """Return the GGUF file that a path names, by itself or as the only model of a folder."""
    if not path.is_dir():
        return path if path.suffix.lower() == GGUF_SUFFIX else None
    files = sorted(own for own in path.iterdir() if own.suffix.lower() == GGUF_SUFFIX)
    if not files or any(path.glob("*.safetensors")) or any(path.glob("*.onnx")):
        return None
    if files[1:]:
        raise InputError(
            f"{path} holds several GGUF files: {', '.join(own.name for own in files[:8])}.",
            "Give the path of one.",
        )
    return files[0]


def gguf_in(snapshot: hub.Snapshot, named: str | None) -> str | None:
    """Return the GGUF file of a repository, if `--file` names one or it has no other model."""
    files = sorted(own for own in snapshot.files if own.endswith(GGUF_SUFFIX))
    if not files or named in files:
        return named if files else None
    has_others = snapshot.matching((*hub.WEIGHTS_PATTERNS, "*.onnx"))
    if not (named.endswith(GGUF_SUFFIX) if named else not has_others):
        return None
    if named or files[1:]:
        raise InputError(
            f"{snapshot.repository} has the GGUF files {', '.join(files[:30])}.",
            "Choose one with --file.",
        )
    return files[0]


def from_gguf(path: Path, source: Source) -> Bundle:
    file, engine = path.absolute(), BACKENDS["llama.cpp"]
    with file.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise InputError(
                f"{path} does not start as a GGUF file does.",
                "Download it again. From a Git repository, that takes `git lfs pull`.",
            )
    beside = own if (own := file.with_name(TOKENIZER_FILE)).is_file() else None

    def make(folder: Path) -> Bundle:
        with making_models():
            from toolkit.convert.engines.gguf_files import check_file, import_file, tokenizer_in

        run_job(f"Checking {file.name}", engine, check_file, file)
        title = f"Reading the tokenizer in {file.name}"
        rebuilt = None if beside else run_job(title, BACKENDS["torch"], tokenizer_in, file)
        job = file, folder, source, beside, rebuilt
        return run_job(f"Importing {file.name}", engine, import_file, *job)

    checksums = [file_digest(file), beside and file_digest(beside)]
    key = ["gguf file", ENGINE_VERSION, file.stem, source.model_dump(), checksums]
    return stored(file.stem, key, make)
