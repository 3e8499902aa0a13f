"""One client of `serving.py`, on tritonclient. It answers on stdin as `contender.py` does.

python triton_side.py http|grpc ADDRESS INPUTS.npz
"""

import importlib
import sys

from contender import median_seconds, read_batches
from tritonclient.utils import np_to_triton_dtype

kind, address, file = sys.argv[1:]
triton = importlib.import_module(f"tritonclient.{kind}")
client = triton.InferenceServerClient(address)
inputs = [
    triton.InferInput(name, list(own.shape), np_to_triton_dtype(own.dtype)).set_data_from_numpy(own)
    for name, own in read_batches(file)[0].items()
]
for line in sys.stdin:
    print(
        median_seconds(lambda: client.infer("m", inputs).as_numpy("logits"), float(line)),
        flush=True,
    )
