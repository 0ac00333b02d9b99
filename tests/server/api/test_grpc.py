"""What tritonclient's helpers do not reach: typed contents, other dialects, health, reflection, the descriptors."""

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc

from protos import build
from tests.server.api.models import assert_same, extremes
from trunkline_server import protos

SERVICE = "inference.GRPCInferenceService"
FIELDS = {"BOOL": "bool", "INT8": "int", "INT16": "int", "INT32": "int", "INT64": "int64", "UINT8": "uint"}
FIELDS |= {"UINT16": "uint", "UINT32": "uint", "UINT64": "uint64", "FP32": "fp32", "FP64": "fp64", "BYTES": "bytes"}


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.grpc) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def echo_request(datatype, shape, field="", values=(), raw=()):
    contents = {"contents": {f"{field}_contents": values}} if field else {}
    tensor = {"name": "x", "datatype": datatype, "shape": shape, **contents}
    return service_pb2.ModelInferRequest(model_name=f"echo_{datatype}", inputs=[tensor], raw_input_contents=raw)


@pytest.mark.parametrize(("datatype", "field"), FIELDS.items())
def test_typed_contents(stub, datatype, field):
    array = extremes(datatype)
    values = [value.encode() if isinstance(value, str) else value for value in array.ravel().tolist()]
    assert_same(InferResult(stub.ModelInfer(echo_request(datatype, [2, 3], field, values))).as_numpy("y"), array)


def test_any_byte_but_zero_is_true(stub):
    assert stub.ModelInfer(echo_request("BOOL", [1, 3], raw=[b"\0\2\xff"])).raw_output_contents == [b"\0\1\1"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (echo_request("INT8", [1, 2], "int", [1, 128]), "element 1 of input 'x' is 128"),
        (echo_request("FP32", [1, 1], "fp64", [1]), "in fp32_contents"),
        (echo_request("FP16", [1, 1], "fp32", [1]), "raw_input_contents"),
        (echo_request("FP32", [1, 1], "fp32", [1], [bytes(4)]), "both"),
        (echo_request("FP32", [1, 1], raw=[bytes(4)] * 2), "1 inputs but 2"),
        (echo_request("FP32", [1, 2], raw=[bytes(7)]), "7 bytes"),
        (echo_request("FP32", [-1, 2], raw=[bytes(8)]), "non-negative"),
        (echo_request("BYTES", [1, 1], raw=[b"\xff\xff\xff\xffa"]), "BYTES elements"),
        (echo_request("BYTES", [1 << 20, 1 << 20], raw=[bytes(8)]), "has 2 elements"),
        (b"\xff\xff", "not a valid ModelInferRequest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_message_is_told_its_cause(channel, message, cause):
    with pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary(f"/{SERVICE}/ModelInfer")(
            message if type(message) is bytes else message.SerializeToString()
        )
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in raised.value.details()


def test_a_flood_of_empty_tensors_is_refused(channel):
    with pytest.raises(grpc.RpcError, match="at most 16384 inputs"):
        channel.unary_unary(f"/{SERVICE}/ModelInfer")(b"\x2a\x00" * 100_000)


def test_a_streamed_failure_keeps_its_id(stub):
    bad, good = echo_request("FP32", [1, 1]), echo_request("FP32", [1, 1], "fp32", [2])
    bad.id = "first"
    failure, success = stub.ModelStreamInfer(iter([bad, good]))
    assert (failure.infer_response.id, bool(failure.error_message), success.error_message) == ("first", True, "")
    assert success.infer_response.raw_output_contents == [np.float32(2).tobytes()]


def test_kserves_form_of_load(channel):
    name_in_field_one = b"\x0a\x04pair"
    assert channel.unary_unary(f"/{SERVICE}/RepositoryModelLoad")(name_in_field_one) == name_in_field_one + b"\x10\x01"


def test_health(channel):
    health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
    watch = health.Watch(request)
    assert health.Check(request).status == next(watch).status == health_pb2.HealthCheckResponse.SERVING
    watch.cancel()


def test_reflection_describes_every_service(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
    pool = descriptor_pool.DescriptorPool(database)
    services = {name: pool.FindServiceByName(name) for name in database.get_services()}
    assert services[SERVICE].methods_by_name["ModelStreamInfer"].client_streaming


def test_our_messages_agree_with_tritonclients():
    only_ours, seen = set(), set()

    def compare(ours, theirs):
        assert ours.full_name == theirs.full_name
        if ours.full_name in seen:
            return
        seen.add(ours.full_name)
        for field in ours.fields:
            other = theirs.fields_by_number.get(field.number)
            if other is None:
                only_ours.add(ours.name)
                continue
            assert (field.name, field.type, field.is_repeated) == (other.name, other.type, other.is_repeated)
            if field.message_type:
                compare(field.message_type, other.message_type)
            for value in field.enum_type.values if field.enum_type else ():
                assert other.enum_type.values_by_name[value.name].number == value.number

    their_methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name
    for method in protos.POOL.FindServiceByName(SERVICE).methods:
        compare(method.input_type, their_methods[method.name].input_type)
        compare(method.output_type, their_methods[method.name].output_type)
    assert only_ours == {"RepositoryModelLoadResponse", "RepositoryModelUnloadResponse"}  # for KServe


def test_the_shipped_descriptors_are_current(tmp_path):
    assert build.build(tmp_path / "fresh") == 0
    parse = descriptor_pb2.FileDescriptorSet.FromString
    assert parse((tmp_path / "fresh").read_bytes()) == parse(build.DESCRIPTORS.read_bytes()), "run protos/build.py"
