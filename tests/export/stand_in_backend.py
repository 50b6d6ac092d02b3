"""Runs inside Triton's Python backend, in the place of the native backends that its wheel lacks."""

import json
import os
import sys

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        sys.path.append(os.environ["STAND_IN_PACKAGES"])  # last, so that NumPy 1 stays in front
        config = json.loads(arguments["model_config"])
        self.inputs, self.outputs = ([port["name"] for port in config[side]] for side in ("input", "output"))
        path = os.path.join(triton.get_model_dir(), config["default_model_filename"])
        self.run = self.load_onnx(path) if config["backend"] == "onnxruntime" else self.load_torchscript(path)

    def load_onnx(self, path):
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return lambda arrays: session.run(self.outputs, arrays)

    def load_torchscript(self, path):
        import torch

        module = torch.jit.load(path)

        def position(name):
            return int(name.split("__", 1)[1])

        def run(arrays):
            result = module(*(torch.tensor(arrays[name]) for name in sorted(arrays, key=position)))
            result = result if isinstance(result, tuple) else (result,)
            return [result[position(name)].detach().numpy() for name in self.outputs]

        return run

    def execute(self, requests):
        responses = []
        for request in requests:
            arrays = {name: triton.get_input_tensor_by_name(request, name).as_numpy() for name in self.inputs}
            responses.append(
                triton.InferenceResponse(list(map(triton.Tensor, self.outputs, self.run(arrays))))
            )
        return responses
