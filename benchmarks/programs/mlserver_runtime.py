"""A custom MLServer runtime, written as its manual shows, that runs a file on ONNX Runtime."""

import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse


class Runtime(MLModel):
    async def load(self) -> bool:
        given, options = self.settings.parameters, onnxruntime.SessionOptions()
        options.intra_op_num_threads = given.extra["threads"]
        # toolkit's server does the same, so that no side is slowed by idle threads.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(given.uri, options)
        return True

    async def predict(self, request: InferenceRequest) -> InferenceResponse:
        inputs = {tensor.name: NumpyCodec.decode_input(tensor) for tensor in request.inputs}
        output = NumpyCodec.encode_output("logits", self._session.run(None, inputs)[0])
        return InferenceResponse(model_name=self.name, outputs=[output])
