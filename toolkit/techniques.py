"""The registry of compression techniques, and the names of the variants that they make.

A technique is one module with a Step; docs/add-a-technique.md shows how to write one. This module
imports none of them, so every layer can read the names.
"""

from collections.abc import Collection

from toolkit.errors import InputError, suggest

# Each technique's Step, under the word that stands for it in a variant's name.
TECHNIQUES = {
    "pruned": "toolkit.models.steps.prune:Prune",
    "distilled": "toolkit.models.steps.distill:Distill",
    "cascade": "toolkit.models.steps.cascade:Cascade",
    "int8": "toolkit.models.steps.quantize:Quantize",
    "bf16": "toolkit.models.steps.bf16:Bf16",
    "int4": "toolkit.models.steps.int4:Int4",
}

_PRECISIONS = ("float", "bf16", "int8", "int4")
# A cascade has the variant of its last stage, which is its model file, unless that one is float.
_CASCADE = "cascade"
_WORDS = [word for word in TECHNIQUES if word not in (*_PRECISIONS, _CASCADE)]
# Every technique that leaves a model in float can be followed by int8.
ASKED_VARIANTS = (*_PRECISIONS, *(name for word in _WORDS for name in (word, f"{word}-int8")))
VARIANTS = (*ASKED_VARIANTS, _CASCADE)
# Only an engine's converter makes int4.
ONNX_VARIANTS = tuple(name for name in VARIANTS if name != "int4")


def variant_named(name: str) -> str:
    """Return `name` if it is a variant's, or raise an InputError that suggests a similar one."""
    if name not in VARIANTS:
        raise InputError(f"There is no variant named {name!r}.", suggest(name, VARIANTS))
    return name


def techniques_in(variant: str) -> list[str]:
    """Return the words of the techniques that make a variant, in the order of its name."""
    return [] if variant == "float" else variant.split("-")


def variant_made_by(techniques: Collection[str]) -> str:
    """Return the name of the variant that these techniques make."""
    words = set(techniques) - {_CASCADE} or set(techniques)
    return "-".join(sorted(words, key=lambda word: word in _PRECISIONS)) or "float"


def variant_that_is(*, pruned: object, int8: object) -> str:
    """Return the name of the variant that is pruned or not, and int8 or not."""
    return variant_made_by([word for word, is_so in (("pruned", pruned), ("int8", int8)) if is_so])
