"""MLServer in its fastest form: no worker processes, access log, metrics or compression."""

import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse
from peer_script import Runner, read_arguments


class OnnxModel(MLModel):
    async def load(self) -> bool:
        self._run = Runner(self.settings.parameters.uri)
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        results = self._run({tensor.name: NumpyCodec.decode_input(tensor) for tensor in payload.inputs})
        outputs = [NumpyCodec.encode_output(name, array) for name, array in results.items()]
        return InferenceResponse(model_name=self.name, outputs=outputs)


async def serve() -> None:
    arguments = read_arguments()
    settings = Settings(
        host="127.0.0.1",
        http_port=arguments.http_port,
        grpc_port=arguments.grpc_port,
        debug=False,
        metrics_endpoint=None,
        gzip_enabled=False,
        parallel_workers=0,
    )
    models = [
        ModelSettings(name=name, implementation=OnnxModel, parameters={"uri": path})
        for name, path in arguments.models.items()
    ]
    await MLServer(settings).start(models)


if __name__ == "__main__":
    uvloop.run(serve())
