"""The model file for Triton's Python backend: runs each batch that Triton forms as one ONNX Runtime call."""

import json

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        parameters = json.loads(arguments["model_config"])["parameters"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(parameters["threads"]["string_value"])
        self.session = onnxruntime.InferenceSession(parameters["path"]["string_value"], options)
        self.inputs = [port.name for port in self.session.get_inputs()]
        self.outputs = [port.name for port in self.session.get_outputs()]

    def execute(self, requests):
        parts = {
            name: [triton.get_input_tensor_by_name(request, name).as_numpy() for request in requests]
            for name in self.inputs
        }
        results = self.session.run(None, {name: _decoded(np.concatenate(arrays)) for name, arrays in parts.items()})
        cuts = np.cumsum([len(array) for array in parts[self.inputs[0]]])[:-1]
        answers = zip(*(np.split(result, cuts) for result in results))
        return [triton.InferenceResponse(list(map(triton.Tensor, self.outputs, answer))) for answer in answers]


def _decoded(array):
    return np.vectorize(bytes.decode, [object])(array) if array.dtype == object else array
