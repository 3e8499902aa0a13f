"""Write one of llama.cpp's standard quantizations: python quantize_gguf.py SOURCE TYPE OUTPUT."""

import ctypes
import sys

import llama_cpp

if __name__ == "__main__":
    source, name, output = sys.argv[1:]
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
    sys.exit(
        llama_cpp.llama_model_quantize(source.encode(), output.encode(), ctypes.byref(parameters))
    )
