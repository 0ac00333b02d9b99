"""What the scripts that run in a peer's environment share."""

import argparse
import json

import onnxruntime


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("models", type=json.loads, help="each model's file, by name")
    parser.add_argument("--http-port", type=int)
    parser.add_argument("--grpc-port", type=int)
    return parser.parse_args()


class Runner:
    def __init__(self, path: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path, options)
        self._names = [output.name for output in self._session.get_outputs()]

    def __call__(self, feed: dict) -> dict:
        return dict(zip(self._names, self._session.run(None, feed)))
