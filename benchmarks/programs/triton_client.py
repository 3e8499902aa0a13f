"""One client of `serving.py`, on tritonclient. It answers as `timing.py` describes.

python triton_client.py http|grpc ADDRESS INPUTS.npz
"""

import importlib
import sys

from timing import read_batches, time_on_request
from tritonclient.utils import np_to_triton_dtype

kind, address, file = sys.argv[1:]
triton = importlib.import_module(f"tritonclient.{kind}")
client = triton.InferenceServerClient(address)
inputs = []
for name, array in read_batches(file)[0].items():
    tensor = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    inputs.append(tensor.set_data_from_numpy(array))
time_on_request(lambda: client.infer("m", inputs).as_numpy("logits"))
