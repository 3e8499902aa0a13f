"""Each engine's converter, by the format that it writes."""

from toolkit.convert.engines import to_ctranslate2, to_gguf, to_onnxruntime_genai, to_openvino_genai

CONVERTERS = {
    "ctranslate2": to_ctranslate2.CONVERTER,
    "onnxruntime-genai": to_onnxruntime_genai.CONVERTER,
    "openvino-genai": to_openvino_genai.CONVERTER,
    "gguf": to_gguf.CONVERTER,
}
