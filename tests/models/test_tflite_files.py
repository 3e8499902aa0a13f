import flatbuffers
import pytest

from toolkit.models.sources.tflite_files import is_quantized


@pytest.mark.parametrize("scales", [[], [0.5]])
def test_a_file_is_quantized_if_a_tensor_has_a_scale(scales, tmp_path):
    builder = flatbuffers.Builder()

    def vector(prepend, items):
        builder.StartVector(4, len(items), 4)
        for item in items:
            prepend(item)
        return builder.EndVector()

    def table(field, value):
        builder.StartObject(field + 1)
        builder.PrependUOffsetTRelativeSlot(field, value, 0)
        return builder.EndObject()

    tensor = table(4, table(2, vector(builder.PrependFloat32, scales)))
    subgraph = table(0, vector(builder.PrependUOffsetTRelative, [tensor]))
    builder.Finish(table(2, vector(builder.PrependUOffsetTRelative, [subgraph])), b"TFL3")
    (tmp_path / "m.tflite").write_bytes(builder.Output())
    assert is_quantized(tmp_path / "m.tflite") == bool(scales)
