"""The gRPC messages of inference.proto, and the tensors in them."""

from collections.abc import Mapping
from functools import cache
from subprocess import CalledProcessError
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from numpy.typing import NDArray

from toolkit.errors import InputError, SystemFault
from toolkit.protocol.compiler import descriptor_set
from toolkit.protocol.tensors import datatype_of, from_raw, from_values, tensor_error, to_raw

SERVICE = "inference.GRPCInferenceService"
# A frame can hold a whole image, and the flow-control window is large from the start.
CHANNEL_OPTIONS = (
    ("grpc.http2.max_frame_size", (1 << 24) - 1),
    ("grpc.http2.lookahead_bytes", 1 << 23),
)

_CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


@cache
def message(name: str) -> Any:
    """Return the class of the message with this name."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"inference.{name}"))


def service_methods() -> Any:
    """Return the descriptors of the service's methods."""
    return _pool().FindServiceByName(SERVICE).methods


@cache
def _pool() -> Any:
    try:
        compiled = descriptor_set().read_bytes()
    except (CalledProcessError, OSError) as error:
        raise SystemFault(
            "The gRPC protocol's .proto files are not compiled, and could not be compiled here.",
            "Install toolkit again with pip, which compiles them, and rebuild any image.",
        ) from error
    # The pool is private because tritonclient and KServe put the same names in the default one.
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.Add(file)
    return pool


def read_tensors(entries: Any, raw: Any) -> dict[str, NDArray[Any]]:
    """Return the arrays of a message's InferTensors, given its list of raw contents."""
    if raw and len(raw) != len(entries):
        raise InputError(f"There are {len(entries)} tensors and {len(raw)} raw contents.")
    tensors = {}
    for index, entry in enumerate(entries):
        name, datatype, shape = entry.name, entry.datatype, list(entry.shape)
        if name in tensors:
            raise tensor_error(name, "comes twice")
        if "shared_memory_region" in entry.parameters:
            raise tensor_error(name, "is in shared memory, which this server does not offer")
        if raw:
            tensors[name] = from_raw(name, datatype, shape, raw[index])
        else:
            field = _CONTENTS_FIELDS.get(datatype)
            values = list(getattr(entry.contents, field)) if field else []
            tensors[name] = from_values(name, datatype, shape, values)
    return tensors


def write_tensors(tensors: Mapping[str, NDArray[Any]], entries: Any, raw: Any) -> None:
    """Add arrays to a message's InferTensors and to its list of raw contents."""
    for name, array in tensors.items():
        entries.add(name=name, datatype=datatype_of(array), shape=array.shape)
        raw.append(bytes(to_raw(array)))
