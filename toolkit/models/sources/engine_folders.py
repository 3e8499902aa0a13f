"""Importing a folder that CTranslate2's converter wrote."""

from pathlib import Path

from toolkit.backends import BACKENDS
from toolkit.backends.engines.ctranslate2 import WEIGHTS_FILE
from toolkit.bundle import TOKENIZER_FILE, Bundle
from toolkit.bundle.generation import ModelKind
from toolkit.errors import InputError
from toolkit.execution.ready import run_job
from toolkit.files import file_digest
from toolkit.models.sources.engine_checkpoints import ENGINE_VERSION
from toolkit.models.store import making_models, stored

_TASKS = {
    "decoder": "text-generation",
    "encoder-decoder": "text2text-generation",
    "whisper": "automatic-speech-recognition",
}


def from_folder(source: Path, kind: ModelKind) -> Bundle:
    name, task = source.resolve().name, _TASKS[kind]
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
