"""The gRPC messages, with the field numbers of KServe's and Triton's clients.

They are built in a pool of their own, since each client's generated code claims the same names in
the default one.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from numpy.typing import NDArray

from toolkit.errors import InputError
from toolkit.protocol.tensors import datatype_of, fault, from_raw, from_values, to_raw

SERVICE = "inference.GRPCInferenceService"
# Frames as large as a photo, and no waiting for the window to grow.
CHANNEL_OPTIONS = (
    ("grpc.http2.max_frame_size", (1 << 24) - 1),
    ("grpc.http2.lookahead_bytes", 1 << 23),
)

_BY_NAME = "1 name string, 2 version string"
_CHANGE = "1 repository_name string, 2 model_name string, 3 parameters {Parameter"
_COMPUTE = "compute_input Duration", "compute_infer Duration", "compute_output Duration"
_STAGES = (
    "success Duration",
    "fail Duration",
    "queue Duration",
    *_COMPUTE,
    "cache_hit Duration",
    "cache_miss Duration",
)
# Each field's number, name and type. "*" is a list of that type, and "{" a map from names to it.
_MESSAGES = {
    "ServerLiveRequest": "",
    "ServerLiveResponse": "1 live bool",
    "ServerReadyRequest": "",
    "ServerReadyResponse": "1 ready bool",
    "ModelReadyRequest": _BY_NAME,
    "ModelReadyResponse": "1 ready bool",
    "ServerMetadataRequest": "",
    "ServerMetadataResponse": f"{_BY_NAME}, 3 extensions *string",
    "ModelMetadataRequest": _BY_NAME,
    "ModelMetadataResponse": "1 name string, 2 versions *string, 3 platform string, "
    "4 inputs *Tensor, 5 outputs *Tensor",
    "Parameter": "1 bool_param bool, 2 int64_param int64, 3 string_param string",
    "Contents": "1 BOOL *bool, 2 INT *int32, 3 INT64 *int64, 4 UINT *uint32, 5 UINT64 *uint64, "
    "6 FP32 *float, 7 FP64 *double, 8 BYTES *bytes",
    "Tensor": "1 name string, 2 datatype string, 3 shape *int64, 4 parameters {Parameter, "
    "5 contents Contents",
    "Wanted": "1 name string, 2 parameters {Parameter",
    "ModelInferRequest": "1 model_name string, 2 model_version string, 3 id string, "
    "4 parameters {Parameter, 5 inputs *Tensor, 6 outputs *Wanted, 7 raw *bytes",
    "ModelInferResponse": "1 model_name string, 2 model_version string, 3 id string, "
    "4 parameters {Parameter, 5 outputs *Tensor, 6 raw *bytes",
    "ModelStreamInferResponse": "1 error_message string, 2 infer_response ModelInferResponse",
    "ModelConfigRequest": _BY_NAME,
    "ModelConfigResponse": "1 config Config",
    "Config": "1 name string, 2 platform string, 4 max_batch_size int32, 5 input *Input, "
    "6 output *Output, 7 instance_group *Group, 17 backend string",
    "Input": "1 name string, 2 data_type DataType, 4 dims *int64",
    "Output": "1 name string, 2 data_type DataType, 3 dims *int64",
    "Group": "1 name string, 2 count int32, 4 kind Kind",
    "ModelStatisticsRequest": _BY_NAME,
    "ModelStatisticsResponse": "1 model_stats *Statistics",
    "Statistics": f"{_BY_NAME}, 3 last_inference uint64, 4 inference_count uint64, "
    "5 execution_count uint64, 6 inference_stats Stages, 7 batch_stats *Batches",
    "Stages": ", ".join(f"{number} {own}" for number, own in enumerate(_STAGES, 1)),
    "Batches": ", ".join(f"{n} {own}" for n, own in enumerate(("batch_size uint64", *_COMPUTE), 1)),
    "Duration": "1 count uint64, 2 ns uint64",
    "RepositoryIndexRequest": "1 repository_name string, 2 ready bool",
    "RepositoryIndexResponse": "1 models *Indexed",
    "Indexed": f"{_BY_NAME}, 3 state string, 4 reason string",
    "RepositoryModelLoadRequest": _CHANGE,
    "RepositoryModelLoadResponse": "",
    "RepositoryModelUnloadRequest": _CHANGE,
    "RepositoryModelUnloadResponse": "",
    # Not sent: what toolkit reads of a config.pbtxt, in Triton's words and in AMD's.
    "ConfigFile": "1 max_batch_size int32, 2 input *Port, 3 output *Port, 4 inputs *Port, "
    "5 outputs *Port, 6 default_model_filename string",
    "Port": "1 name string, 2 dims *int64, 3 shape *int64",
}
_NUMBERS = "UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64"
_ENUMS = {
    "DataType": [f"TYPE_{own}" for own in f"INVALID BOOL {_NUMBERS} STRING".split()],
    "Kind": ["KIND_AUTO", "KIND_GPU", "KIND_CPU"],
}


@cache
def message(name: str) -> Any:
    """A message's class."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"inference.{name}"))


@cache
def _pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(
        name="inference.proto", package="inference", syntax="proto3"
    )
    for name, values in _ENUMS.items():
        file.enum_type.add(
            name=name, value=[{"name": v, "number": n} for n, v in enumerate(values)]
        )
    for name, fields in _MESSAGES.items():
        own = file.message_type.add(name=name)
        for field in filter(None, fields.split(", ")):
            _add_field(own, *field.split())
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def _add_field(owner: Any, number: str, name: str, kind: str) -> None:
    label, bare = "LABEL_REPEATED" if kind[0] in "*{" else "LABEL_OPTIONAL", kind.lstrip("*{")
    if kind[0] == "{":
        entry = owner.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
        _add_field(entry, "1", "key", "string")
        _add_field(entry, "2", "value", bare)
        bare = f"{owner.name}.{entry.name}"
    typed = (
        {"type": f"TYPE_{bare.upper()}"} if bare.islower() else {"type_name": f".inference.{bare}"}
    )
    owner.field.add(name=name, number=int(number), label=label, **typed)


def read_tensors(entries: Any, raw: Any) -> dict[str, NDArray[Any]]:
    if raw and len(raw) != len(entries):
        raise InputError(f"There are {len(entries)} tensors and {len(raw)} raw contents.")
    tensors = {}
    for at, entry in enumerate(entries):
        name, datatype = entry.name, entry.datatype
        if name in tensors or "shared_memory_region" in entry.parameters:
            raise fault(name, "comes twice, or in shared memory, which this server does not offer")
        declared = name, datatype, list(entry.shape)
        if raw:
            tensors[name] = from_raw(*declared, raw[at])
        else:
            fields = entry.contents.DESCRIPTOR.fields_by_name
            field = next((f for f in (datatype, datatype.rstrip("12368")) if f in fields), None)
            values = list(getattr(entry.contents, field)) if field else []
            tensors[name] = from_values(*declared, values)
    return tensors


def write_tensors(tensors: Any, entries: Any, raw: Any) -> None:
    for name, array in tensors.items():
        entries.add(name=name, datatype=datatype_of(array), shape=array.shape)
        raw.append(bytes(to_raw(array)))
