"""Everything in a `:predict` request that depends on the model's task."""

import base64
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import Bundle, BundleInfo
from toolkit.data.columns import Columns, choose_columns, is_usual_text
from toolkit.data.tables import Table, name_key
from toolkit.data.unused_names import is_option, is_second_text, listed
from toolkit.errors import InputError
from toolkit.inference.reporting import WarningKeeper
from toolkit.protocol.tensors import from_nested
from toolkit.tasks.feature_extraction import FeatureExtraction, own_embedding

# Comparing names is slow, and happens in the thread that answers every request.
MAX_COMPARED_KEYS = 200

_PAIR_TASKS = ("text-classification", "question-answering", "feature-extraction")
_GREY_PIXEL_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg=="
)
_EXAMPLES: dict[str | None, dict[str, Any]] = {
    "question-answering": {"instances": [{"question": "Who sings?", "context": "Ada sings."}]},
    "zero-shot-classification": {
        "instances": ["The soup was cold."],
        "parameters": {"candidate_labels": ["food", "travel"]},
    },
}


def takes_files(info: BundleInfo) -> bool:
    """Whether an instance is the content of a file, which may also be a request's whole body."""
    return bool(info.image)


def decode_instances(info: BundleInfo, instances: list[Any]) -> list[Any]:
    """Convert instances from their JSON form to the inputs of the model's pipeline."""
    return list(map(_decode_image, instances)) if info.image else instances


def _decode_image(instance: Any) -> Any:
    """Return pixels or a file's bytes. Never return a string, which a pipeline would open."""
    if isinstance(instance, list):
        return from_nested("instances", "UINT8", instance)
    while isinstance(instance, dict) and len(instance) == 1:
        (instance,) = instance.values()
    with suppress(ValueError):
        if isinstance(instance, str):
            return base64.b64decode(re.sub(r"^data:[^,]*,|\s", "", instance), validate=True)
    raise InputError(
        'An image must be {"b64": "..."} with its file in base64, or lists of pixels.',
        "Or send the file itself as the body.",
    )


def example_request(bundle: Bundle) -> dict[str, Any] | None:
    """Return a short request body that works for this model, if there is one."""
    info, table = bundle.info, bundle.info.table
    if info.image or info.text:
        instance = {"b64": _GREY_PIXEL_PNG} if info.image else "What a lovely day."
        return _EXAMPLES.get(info.task, {"instances": [instance]})
    if table and table.width <= 50 and not table.unread_columns:
        inputs = read_cases(bundle.path)[0].inputs
        numbers = [float(f"{cell:.3g}") for cell in inputs.get("X", [[]])[0]]
        row: dict[int, Any] = dict(zip(table.number_columns, numbers, strict=True))
        row |= zip(table.text_columns, map(str, inputs.get("texts", [[]])[0]), strict=True)
        return {"instances": [[row[column] for column in sorted(row)]]}
    return None


def check_request(info: BundleInfo, unused: Iterable[str], options: Collection[str]) -> list[str]:
    """Return the task's warnings about a request's options. Raise if it needs an `unused` key."""
    if info.task == "text-classification":
        _refuse_query(unused, "The request")
    if info.task is None and options:
        return [f"The model has no task, so the option {listed(options)} is not used."]
    is_unpooled = info.task == FeatureExtraction.name and "pooling" not in options
    if is_unpooled and own_embedding(info) not in (None, info.main_output.name):
        return [
            f"These are the tokens' states. For the model's own {own_embedding(info)!r}, send "
            '"parameters": {"pooling": true}.'
        ]
    return []


def check_instance_keys(info: BundleInfo, keys: list[str], inputs: Collection[str]) -> list[str]:
    """Return a warning about the keys that the task does not read, but that look meant for it."""
    if info.task is None:
        unused = [key for key in keys if key not in inputs]
    elif info.text and len(keys) > MAX_COMPARED_KEYS:
        return [f"The instances have {len(keys):,} keys, of which at most two are used."]
    elif info.text:
        unused = _unused_text_keys(info, keys)
    else:
        columns = {name.casefold() for name in info.table.names or keys} if info.table else keys
        extra = [key for key in keys if key.casefold() not in columns]
        unused = list(filter(is_option, extra[:MAX_COMPARED_KEYS]))
    return [f"An instance has {listed(unused)}, which is not used."] if unused else []


def _unused_text_keys(info: BundleInfo, keys: list[str]) -> list[str]:
    table = Table(Path("The input"), tuple(keys), lambda _: (), (), "row")
    try:
        # Its own warnings speak of the command's options, and would go to the server's log.
        with progress.reporting_to(WarningKeeper()):
            choice = choose_columns(table, Columns(), ())
    except InputError:
        if info.task == "text-classification":
            _refuse_query(keys, "An instance")
        raise
    read = (choice.text, choice.pair if info.task in _PAIR_TASKS else None)
    unread = [key for index, key in enumerate(keys) if index not in read]
    if info.task == "text-classification" and choice.pair is None:
        _refuse_query(unread, "An instance")
    return [key for key in unread if is_second_text(key) or is_usual_text(key) or is_option(key)]


def _refuse_query(unused: Iterable[str], where: str) -> None:
    """Raise if a query is unused, because a reranker's scores would then mean nothing."""
    if queries := [key for key in unused if name_key(key) == "query"]:
        raise InputError(
            f"{where} has {listed(queries)}, which the model would not see.",
            'Send each pair of texts as an instance {"text": ..., "text_pair": ...}.',
        )
