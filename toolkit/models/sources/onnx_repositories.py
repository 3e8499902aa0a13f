"""An ONNX file of a Hugging Face repository, described by the files that come with it."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any

from toolkit import progress
from toolkit.bundle import Bundle, BundleInfo, Source, seal, write_labels
from toolkit.convert.describe import Description, with_embedding_options
from toolkit.errors import InputError, first_words, suggest
from toolkit.files import file_digest, staged
from toolkit.models.sources.checkpoints import task_of_checkpoint
from toolkit.models.sources.hub import SETTINGS_PATTERNS, Snapshot
from toolkit.models.sources.model_files import ModelFile
from toolkit.models.sources.own_models import Amendment, imported
from toolkit.models.sources.tokenizer_files import (
    as_tokenizer_json,
    optional_config,
    preprocessing_in,
)
from toolkit.models.store import making_models
from toolkit.processors.preprocess import IMAGE_CONFIGS
from toolkit.tasks import Task, task_name

# These models count positions from 2, so they take two tokens fewer than they have positions.
_LIKE_ROBERTA = ("camembert", "longformer", "mpnet", "roberta", "xlm-roberta")


def chosen_file(repository: str, names: Sequence[str], wanted: str | None) -> str:
    """Return the ONNX file that `--file` names. The default is model.onnx, or the only one."""
    files = sorted(name for name in names if name.endswith(".onnx"))
    if not files:
        raise InputError(f"{repository} has no ONNX file to choose.", "Leave out --file.")
    name = str(PurePosixPath(wanted or "model.onnx"))
    found = [name] if name in files else [file for file in files if file.endswith(f"/{name}")]
    if len(found := found or ([] if wanted else files)) == 1:
        return found[0]
    if not found:
        raise InputError(f"{repository} has no ONNX file {wanted}.", suggest(name, files))
    raise InputError(
        f"{repository} has {len(found)} ONNX files that could be meant: {', '.join(found[:12])}"
        f"{', ...' if found[12:] else '.'}",
        "Choose one with --file.",
    )


def from_hub(snapshot: Snapshot, file: str, description: Description) -> Bundle:
    """Download one ONNX file with its weights and the repository's settings, and import it."""
    with making_models():
        from toolkit.graph.onnx_files import external_locations

    folder = snapshot.fetch(snapshot.matching(SETTINGS_PATTERNS))
    if task := _task_of(folder, snapshot.repository, description):
        assert task.head
        snapshot.fetch(snapshot.matching(task.head.files_to_fetch(folder)))
    snapshot.fetch([file])
    beside = (PurePosixPath(file).parent / name for name in external_locations(folder / file))
    weights = [name for path in beside if (name := os.path.normpath(path)) in snapshot.files]
    snapshot.fetch(weights)
    # A cache holds links, and ONNX does not follow one to its weights.
    for link in filter(Path.is_symlink, map(folder.joinpath, weights)):
        with staged(link) as copy:
            shutil.copyfile(link, copy)
    source = Source(name=f"{snapshot.repository}/{file}", revision=snapshot.commit)
    return from_folder(folder, file, snapshot.repository, source, description)


def from_folder(folder: Path, file: str, name: str, source: Source, given: Description) -> Bundle:
    """Import an ONNX file, with the task, labels and preprocessing that its folder describes."""
    task, description = _task_of(folder, name, given), given
    config = optional_config(folder / "config.json")
    if (task or given.task) and (own := given.preprocess or preprocessing_in(folder)):
        description = replace(given, preprocess=as_tokenizer_json(own))
        description = replace(description, task=given.task or (task.name if task else None))
        if task and not any(map(Path.is_file, map(folder.joinpath, IMAGE_CONFIGS))):
            limit = _max_length(folder, config)
            if limit and (given.max_length or 0) > limit:
                raise InputError(f"{name} takes at most {limit} tokens.", "Lower --max-length.")
            description = replace(description, max_length=given.max_length or limit)
    elif not given.preprocess:
        task = None
        progress.note(f"{name} has no task that toolkit knows, so its inputs are arrays.")

    def amend(bundle: Bundle) -> Bundle:
        info = bundle.info.model_copy(update={"name": name.rpartition("/")[2], "source": source})
        if task:
            try:
                info = _with_head(task, folder, Bundle(bundle.path, info), given)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise InputError(
                    f"The settings of {name} are not understood: {first_words(error)}.",
                    "Download the ONNX file, and describe it with --task and --preprocess.",
                ) from error
        return seal(bundle.path, info)

    patterns = ("*.json", *(task.head.extra_files if task and task.head else ()))
    settings = [file_digest(path) for own in patterns for path in sorted(folder.glob(own))]
    version = task.head.version if task and task.head else 0
    amendment = Amendment([name, source.model_dump(), settings, given.identity(), version], amend)
    return imported(ModelFile(folder / file, "onnx"), description, False, amendment)


def _task_of(folder: Path, name: str, given: Description) -> type[Task] | None:
    """Return the task that the architecture in config.json is trained for, if it is the one."""
    try:
        return task_of_checkpoint(folder, name, task_name(given.task) if given.task else None)
    except InputError:
        return None


def _max_length(folder: Path, config: dict[str, Any]) -> int | None:
    positions = config.get("max_position_embeddings")
    if isinstance(positions, int) and config.get("model_type") in _LIKE_ROBERTA:
        positions -= 2
    limits = positions, optional_config(folder / "tokenizer_config.json").get("model_max_length")
    # A tokenizer without a limit has 1e30 here.
    return min((own for own in limits if isinstance(own, int) and 0 < own < 2**31), default=None)


def _with_head(task: type[Task], folder: Path, bundle: Bundle, given: Description) -> BundleInfo:
    """Add the labels, activations and pooling that an export of the checkpoint would have."""
    assert task.head
    info, config = bundle.info, optional_config(folder / "config.json")
    default_labels = {index: f"LABEL_{index}" for index in range(config.get("num_labels", 2))}
    labels = {int(i): label for i, label in (config.get("id2label") or default_labels).items()}
    filled = {"problem_type": None, "hidden_size": 1, **config}
    filled |= {"id2label": labels, "num_labels": len(labels)}
    own_labels = bundle.labels()
    fields = task.head.describe(folder, bundle.path, SimpleNamespace(**filled))
    if given.labels and own_labels:
        write_labels(bundle.path, own_labels)
    expected = [spec.name for spec in fields.pop("outputs")]
    if info.main_output.name == "logits" and "logits" not in expected and not given.task:
        # A masked language model's checkpoint can give features, but this graph has its head.
        progress.warn(f"{info.name} does none of toolkit's tasks, so its inputs are arrays.")
        return info.model_copy(update={"task": None, "text": None, "image": None})
    fields["activations"] = fields.get("activations", {}) | info.activations
    return with_embedding_options(info.model_copy(update=fields), given)
