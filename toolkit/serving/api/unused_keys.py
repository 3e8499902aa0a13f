"""Naming the keys of a request that nothing reads."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.bundle import BundleInfo
from toolkit.data.columns import Columns, choose_columns, is_usual_text
from toolkit.data.tables import Table, name_key
from toolkit.data.unused_names import is_option, is_second_text, listed
from toolkit.errors import InputError
from toolkit.inference.reporting import WarningKeeper
from toolkit.tasks.feature_extraction import FeatureExtraction, own_embedding

# With what the usual clients add by themselves.
_PREDICT_KEYS = ("instances", "parameters", "id", "signature_name")
_INFER_KEYS = ("inputs", "outputs", "parameters", "id", "model_name", "model_version")
_INFER_PARAMETERS = ("binary_data_output", "content_type")
# Comparing names takes time in the thread that answers every request.
_MOST_KEYS = 200
_PAIR_TASKS = ("text-classification", "question-answering", "feature-extraction")
_AS_A_PAIR = 'Send each pair of texts as an instance {"text": ..., "text_pair": ...}.'


def of_predict_body(info: BundleInfo, keys: Iterable[str], options: Collection[str]) -> list[str]:
    """Return warnings for the keys beside `instances`, and for unused options and embeddings."""
    unused, warnings = [key for key in keys if key not in _PREDICT_KEYS], []
    if info.task == "text-classification":
        _refuse_a_query(unused, "The request")
    if unused:
        hint = " Options go in 'parameters'." if any(map(is_option, unused[:_MOST_KEYS])) else ""
        warnings.append(f"The request has {listed(unused)}, which is not used.{hint}")
    if info.task is None and options:
        warnings.append(f"The model has no task, so the option {listed(options)} is not used.")
    is_unpooled = info.task == FeatureExtraction.name and "pooling" not in options
    if is_unpooled and own_embedding(info) not in (None, info.main_output.name):
        warnings.append(
            f"These are the tokens' states. For the model's own {own_embedding(info)!r}, send "
            '"parameters": {"pooling": true}.'
        )
    return warnings


def of_instances(info: BundleInfo, instances: Sequence[Any], inputs: Collection[str]) -> list[str]:
    """Return a warning for the instances' keys that look meant. `inputs` are the public names."""
    keys = list({str(key): None for own in instances if isinstance(own, Mapping) for key in own})
    if info.task is None:
        unused = [key for key in keys if key not in inputs]
    elif info.text and keys[_MOST_KEYS:]:
        return [f"The instances have {len(keys):,} keys, of which at most two are used."]
    elif info.text and keys:
        unused = _unused_by_a_text_task(info, keys)
    else:
        columns = {name.casefold() for name in info.table.names or keys} if info.table else keys
        spare = [key for key in keys if key.casefold() not in columns]
        unused = list(filter(is_option, spare[:_MOST_KEYS]))
    return [f"An instance has {listed(unused)}, which is not used."] if unused else []


def _unused_by_a_text_task(info: BundleInfo, keys: list[str]) -> list[str]:
    table = Table(Path("The input"), tuple(keys), lambda _: (), (), "row")
    # Its own warnings speak of the command's options, and would go to the server's log.
    try:
        with progress.reporting_to(WarningKeeper()):
            choice = choose_columns(table, Columns(), ())
    except InputError:
        if info.task == "text-classification":
            _refuse_a_query(keys, "An instance")
        raise
    read = (choice.text, choice.pair if info.task in _PAIR_TASKS else None)
    unread = [key for at, key in enumerate(keys) if at not in read]
    if info.task == "text-classification" and choice.pair is None:
        _refuse_a_query(unread, "An instance")
    return [key for key in unread if is_second_text(key) or is_usual_text(key) or is_option(key)]


def _refuse_a_query(unused: Iterable[str], where: str) -> None:
    """A reranker that never sees the query gives scores that mean nothing."""
    if found := [key for key in unused if name_key(key) == "query"]:
        raise InputError(f"{where} has {listed(found)}, which the model would not see.", _AS_A_PAIR)


def of_infer(keys: Iterable[str], parameters: Iterable[str]) -> str | None:
    """Return a warning for what an inference request has beside its tensors."""
    unused = [key for key in keys if key not in _INFER_KEYS]
    unused += [name for name in parameters if name not in _INFER_PARAMETERS]
    return f"The request has {listed(unused)}, which is not used." if unused else None
