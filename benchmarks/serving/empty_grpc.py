"""A grpc.aio server whose ModelInfer does nothing."""

import argparse

import grpc
import uvloop

REPLY = b"x" * 100


async def model_infer(request: bytes, context: grpc.aio.ServicerContext) -> bytes:
    return REPLY


async def serve(port: int) -> None:
    server, handlers = grpc.aio.server(), {"ModelInfer": grpc.unary_unary_rpc_method_handler(model_infer)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--grpc-port", type=int)
    uvloop.run(serve(parser.parse_known_args()[0].grpc_port))
