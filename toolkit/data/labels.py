"""Matching the labels of a data set to the classes of a model."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files

from toolkit import progress
from toolkit.data.examples import Examples
from toolkit.data.text_files import excerpt
from toolkit.errors import InputError, plural, suggest

WORDNET_ID = re.compile(r"(n\d{8})(?:$|[\s,:;_-]+)", re.IGNORECASE)

# "1,0" is a spreadsheet's decimal comma, while "1,000" may be a thousand.
_NUMBER = re.compile(r"[+-]?\d{1,15}(?:,00?|(?:\.\d*)?(?:[eE][+-]?\d\d?)?)")
_USE_MAP = "Map labels to classes with --label-map LABEL=CLASS."


def class_indices(
    examples: Examples,
    class_names: Sequence[str] | None,
    class_count: int,
    label_map: Mapping[str, str] | None = None,
) -> list[int]:
    """Return each example's class index, for a model with these classes."""
    labels = given_labels(examples)
    classes = Classes(class_names or (), class_count)
    places = dict(examples.label_places)
    for label in labels:
        places.setdefault(label, str(examples.source))
    indices = _apply_label_map(places, label_map or {}, classes)
    rest = {label: place for label, place in places.items() if label not in indices}
    indices |= _match_labels(rest, classes)
    return [indices[label] for label in labels]


def given_labels(examples: Examples) -> tuple[str, ...]:
    """Return a label for every example, or raise an error that says why there is none."""
    if examples.labels is None:
        raise InputError(
            *examples.why_unlabelled or (f"{examples.source} has no labels.", "Give labelled data.")
        )
    if "" in examples.label_places or "" in examples.labels:
        place = examples.label_places.get("", examples.source)
        raise InputError(f"A label is missing ({place}).", "Fill it in or delete the row.")
    return examples.labels


def label_names(examples: Examples, label_map: Mapping[str, str] | None) -> list[str]:
    """Return the distinct labels of the whole data set, sorted, or none if any is a number."""
    renamed = {fold(key): name for key, name in (label_map or {}).items()}
    names: dict[str, str] = {}
    for label in filter(None, examples.label_places):
        name = renamed.get(fold(label), label)
        names.setdefault(fold(name), _normalize(name))
    is_words = all(_whole_number(name) is None for name in names)
    return [names[key] for key in sorted(names)] if is_words else []


@cache
def imagenet_ids() -> tuple[str, ...]:
    """Return the WordNet ids of ImageNet-1k, in class order."""
    return tuple(files("toolkit.data").joinpath("imagenet_ids.txt").read_text("ascii").split())


class Classes:
    """A model's classes, looked up by name or WordNet id."""

    def __init__(self, names: Sequence[str], count: int) -> None:
        if names and len(names) != count:
            raise InputError(
                f"The model has {count:,} classes but {len(names):,} class names.",
                "Give --labels a file with one name for each class, and no header.",
            )
        self.count = count
        self.names = [_without_id(name) for name in names]
        self.background_first = count == 1001 and (
            not names or bool(re.search("background|dummy|^label_0$", names[0], re.IGNORECASE))
        )
        self._by_id: dict[str, list[int]] = {}
        # From the strictest reading to the loosest. Case alone tells ImageNet's "Cardigan", a
        # dog, from its "cardigan".
        self._by_name: list[dict[str, list[int]]] = [{}, {}, {}, {}]
        for index, name in enumerate(names):
            if wordnet := WORDNET_ID.match(name):
                self._by_id.setdefault(wordnet[1].lower(), []).append(index)
            bare = self.names[index]
            synonyms = [synonym for synonym in bare.split(",") if synonym.strip()] or [bare]
            readings = (
                {_normalize(bare)},
                {_normalize(synonyms[0])},
                {fold(bare), fold(synonyms[0])},
                set(map(fold, synonyms)),
            )
            for lookup, keys in zip(self._by_name, readings, strict=True):
                for key in keys:
                    lookup.setdefault(key, []).append(index)
        if not self._by_id and count in (1000, 1001):
            self._by_id = {own: [at] for at, own in enumerate(imagenet_ids(), count - 1000)}

    def find(self, label: str, where: str) -> int | None:
        """Return the index of the class that `label` names, if any."""
        if wordnet := WORDNET_ID.match(label):
            found = self._by_id.get(wordnet[1].lower(), [])
        else:
            keys = (_normalize(label), _normalize(label), fold(label), fold(label))
            matches = (lookup.get(key) for lookup, key in zip(self._by_name, keys, strict=True))
            found = next(filter(None, matches), [])
        if len(found) > 1:
            candidates = " and ".join(f"{at} ({excerpt(self.names[at])})" for at in found[:4])
            raise InputError(
                f"The label {excerpt(label)} ({where}) fits more than one class: {candidates}.",
                f"Choose by index, as in --label-map '{label}={found[0]}'.",
            )
        return found[0] if found else None

    def target(self, key: str, target: str) -> int:
        """Return the class that --label-map gives for `key`, by its name or its index."""
        where = f"given for {key!r} in --label-map"
        index = self.find(target, where)
        if index is None:
            index = _whole_number(target)
        if index is None or not 0 <= index < self.count:
            raise self.no_match(target, where)
        return index

    def no_match(self, label: str, where: str, others: int = 0) -> InputError:
        if WORDNET_ID.match(label):
            advice = (
                "It is not among the model's WordNet ids."
                if self._by_id
                else "The model's classes have no WordNet ids; --labels can give them."
            )
        elif _whole_number(label) is not None:
            advice = f"The model's class indices run from 0 to {self.count - 1}."
        elif self.names:
            advice = suggest(label, (name.split(",")[0] for name in self.names))
        else:
            advice = (
                f"The model's classes are 0 to {self.count - 1} and have no names; --labels can "
                "give them."
            )
        also = f" The same goes for {plural(others, 'other label')}." if others else ""
        return InputError(
            f"The label {excerpt(label)} ({where}) matches no class of the model.{also}",
            f"{advice} {_USE_MAP}",
        )


def _apply_label_map(
    places: Mapping[str, str], label_map: Mapping[str, str], classes: Classes
) -> dict[str, int]:
    """Return the class index of each label that `label_map` covers."""
    targets = {key: classes.target(key, target) for key, target in label_map.items()}
    loosely = {fold(key): key for key in targets}
    keys = {label: label if label in targets else loosely.get(fold(label)) for label in places}
    indices = {label: targets[key] for label, key in keys.items() if key is not None}
    if targets and not indices:
        progress.warn("--label-map changes nothing: none of its labels is in the data.")
    return indices


def _match_labels(places: Mapping[str, str], classes: Classes) -> dict[str, int]:
    """Read all the labels as names and ids, or else all of them as indices."""
    found = {label: classes.find(label, place) for label, place in places.items()}
    named = {label: index for label, index in found.items() if index is not None}
    if len(named) == len(places):
        return named
    numbers = {
        label: number
        for label in places
        if (number := _whole_number(label)) is not None and 0 <= number < classes.count
    }
    if unknown := [label for label in places if label not in named and label not in numbers]:
        raise classes.no_match(unknown[0], places[unknown[0]], len(unknown) - 1)
    if names := [label for label, index in named.items() if numbers.get(label) != index]:
        index = next(label for label in places if label not in named)
        raise InputError(
            f"The labels mix class names, such as {excerpt(names[0])} ({places[names[0]]}), with "
            f"numbers that name no class, such as {index!r} ({places[index]}).",
            f"Use only names or only indices. {_USE_MAP}",
        )
    shift = _background_shift(numbers, places) if classes.background_first else 0
    return {label: number + shift for label, number in numbers.items()}


def _background_shift(numbers: Mapping[str, int], places: Mapping[str, str]) -> int:
    """Return 1 if the labels count from 0 while the model's class 0 is the background, else 0."""
    if 1000 in numbers.values():
        return 0
    if 0 in numbers.values():
        progress.warn("The model's class 0 is the background, so labels 0 to 999 mean 1 to 1000.")
        return 1
    label, number = next(iter(numbers.items()))
    raise InputError(
        f"The model has 1,001 classes, with the background first, so the label {label!r} "
        f"({places[label]}) may mean class {number} or {number + 1}.",
        f"Label the data with WordNet ids or class names. {_USE_MAP}",
    )


def _whole_number(label: str) -> int | None:
    if not _NUMBER.fullmatch(label.strip()):
        return None
    value = float(label.replace(",", "."))
    return int(value) if value.is_integer() else None


def _without_id(name: str) -> str:
    wordnet = WORDNET_ID.match(name)
    return (wordnet and name[wordnet.end() :]) or name


def _normalize(name: str) -> str:
    # macOS stores the accents of folder names decomposed.
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").split())


def fold(name: str) -> str:
    """Return the form in which names are compared, without case or underscores."""
    number = _whole_number(name)
    return _normalize(name).casefold() if number is None else str(number)
