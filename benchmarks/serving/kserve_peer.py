"""KServe on uvloop, without its per-request logs."""

import asyncio
import logging

import grpc
import kserve
import uvicorn
import uvloop
from kserve.utils.numpy_codec import from_np_dtype
from peer_script import Runner, read_arguments


class OnnxModel(kserve.Model):
    def __init__(self, name: str, path: str) -> None:
        super().__init__(name)
        self._run = Runner(path)
        self.ready = True

    async def predict(self, payload: kserve.InferRequest, headers: dict | None = None) -> kserve.InferResponse:
        results = self._run({tensor.name: tensor.as_numpy() for tensor in payload.inputs})
        outputs = [
            kserve.InferOutput(name, list(array.shape), from_np_dtype(array.dtype), array)
            for name, array in results.items()
        ]
        return kserve.InferResponse(payload.id, self.name, outputs)


def keep_to_loopback() -> None:
    """KServe listens on every interface and has no setting for it."""
    configure, make_server = uvicorn.Config.__init__, grpc.aio.server

    def configure_locally(self, *arguments, **options):
        configure(self, *arguments, **options | {"host": "127.0.0.1", "access_log": False})

    def make_local_server(*arguments, **options):
        server = make_server(*arguments, **options)
        add_port = server.add_insecure_port
        server.add_insecure_port = lambda address: add_port(f"127.0.0.1:{address.rpartition(':')[2]}")
        return server

    uvicorn.Config.__init__, grpc.aio.server = configure_locally, make_local_server


if __name__ == "__main__":
    arguments = read_arguments()
    keep_to_loopback()
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    asyncio.set_event_loop(asyncio.new_event_loop())
    server = kserve.ModelServer(
        http_port=arguments.http_port, grpc_port=arguments.grpc_port, enable_latency_logging=False
    )
    for logger in ("kserve", "kserve.trace", "uvicorn.access"):
        logging.getLogger(logger).setLevel(logging.WARNING)
    server.start([OnnxModel(name, path) for name, path in arguments.models.items()])
