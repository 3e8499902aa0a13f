"""Reading a frozen TensorFlow graph, and finding its inputs and outputs."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from toolkit.errors import InputError

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")

_NO_OUTPUTS = ("NoOp", "Assert", "Const", "PlaceholderWithDefault", *PLACEHOLDERS)
# A graph is data, but these would let it reach files, the network or Python.
UNSAFE_OPERATORS = re.compile(
    r"File|PyFunc|Print|Rpc|Dataset|Reader|Summary|^Save|^Restore|^Debug|^ImmutableConst"
    r"|Checkpoints|^LoadAndRemap|^GenerateVocab"
)
# Every SavedModel has these for its own variables.
_CHECKPOINTS = ("SaveV2", "RestoreV2", "MergeV2Checkpoints", "ShardedFilename")


def parse_graph(path: Path) -> Any:
    from google.protobuf.message import DecodeError

    definition = tf.compat.v1.GraphDef()
    try:
        definition.ParseFromString(path.read_bytes())
    except DecodeError:
        definition.Clear()
    if not any(node.op for node in definition.node):
        raise InputError(
            f"{path} is damaged, or is not a frozen TensorFlow graph.",
            "Freeze or download it again. For a SavedModel, give its folder.",
        )
    return definition


def read_graph(path: Path) -> Any:
    check_operators(definition := parse_graph(path), path.name)
    return definition


def all_nodes(definition: Any) -> Iterator[Any]:
    yield from definition.node
    for function in definition.library.function:
        yield from function.node_def


def check_operators(definition: Any, name: str, *, is_saved_model: bool = False) -> None:
    from tensorflow.python.framework import op_def_registry

    kinds = {node.op for node in all_nodes(definition)}
    kinds -= {function.signature.name for function in definition.library.function}
    if unknown := sorted(kind for kind in kinds if op_def_registry.get(kind) is None):
        raise InputError(
            f"{name} has the operator {', '.join(unknown[:5])}, which TensorFlow "
            f"{tf.__version__} does not have.",
            "Use the float model, exported with standard operators only.",
        )
    kinds -= set(_CHECKPOINTS if is_saved_model else ())
    if unsafe := sorted(filter(UNSAFE_OPERATORS.search, kinds)):
        raise InputError(
            f"{name} has the operator {', '.join(unsafe[:5])}, which reaches outside the model.",
            "Export it without, or choose an --input-name and an --output-name that leave it out.",
        )


def node_of(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def placeholders_of(definition: Any) -> list[str]:
    return [node.name for node in definition.node if node.op in PLACEHOLDERS]


def ends_of(definition: Any) -> list[str]:
    """List the nodes whose values nothing reads."""
    read = {node_of(name) for node in definition.node for name in node.input}
    return [n.name for n in definition.node if n.name not in read and n.op not in _NO_OUTPUTS]


def imported(definition: Any) -> Any:
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(definition, name="")
    return graph
