import boto3
import numpy as np
import pytest
from gcp_storage_emulator.server import create_server
from moto.server import ThreadedMotoServer

from tests.production.support import free_port
from tests.server.repository.support import scaler
from trunkline_server.repository import RepositoryError


@pytest.fixture
def s3(monkeypatch, tmp_path):
    """A local mock. Keys, region and endpoint are all explicit, so no client goes looking for them."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for variable in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(variable, str(tmp_path / "absent"))
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    session = boto3.Session("test", "test", region_name="us-east-1")
    bucket = session.resource("s3", endpoint_url=endpoint).create_bucket(Bucket="store")
    options = {"key": "test", "secret": "test", "endpoint_url": endpoint, "client_kwargs": {"region_name": "us-east-1"}}
    yield options, lambda key, data: bucket.put_object(Key=key, Body=data), lambda key: bucket.Object(key).delete()
    server.stop()


@pytest.fixture
def gs(monkeypatch):
    """A local mock. The client is anonymous, and does not look up a bucket's type, so it asks no other host."""
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    gcsfs, port = pytest.importorskip("gcsfs"), free_port()
    options = {"token": "anon", "project": "test", "endpoint_url": f"http://127.0.0.1:{port}"}
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="store"):
        files = gcsfs.GCSFileSystem(**options)
        yield (
            options,
            lambda key, data: files.pipe_file(f"store/{key}", data),
            lambda key: files.rm_file(f"store/{key}"),
        )


@pytest.mark.parametrize("scheme", ["s3", pytest.param("gs", marks=pytest.mark.slow)])
def test_a_repository_in_a_bucket(serve, scheme, request, tmp_path):
    options, write, delete = request.getfixturevalue(scheme)
    settings = {"storage_options": options, "download_dir": tmp_path / "downloads"}

    def put(key, factor):
        write(key, scaler(factor).SerializeToString())

    put("models/a/1/model.onnx", 1)
    put("models/b.onnx", 2)
    put("models-not/c.onnx", 3)
    if scheme == "s3":  # the other mock keeps objects as files, and so cannot hold these
        put("models/../../escaped.onnx", 4)
        write("models/a/", b"")
    served = serve(at=f"{scheme}://store/models/", **settings)
    assert {name: served.factor(name) for name, _ in served.loaded()} == {"a": 1, "b": 2}
    assert not list(tmp_path.rglob("escaped.onnx"))
    untouched = served.repository.get("b")

    put("models/a/2/model.onnx", 5)
    served.poll()
    assert (served.factor("a"), served.repository.get("b")) == (5, untouched)

    delete("models/a/2/model.onnx")
    put("models/b.onnx", 6)
    served.poll()
    assert (served.factor("a"), served.factor("b")) == (1, 6)

    assert serve(at=f"{scheme}://store/models/b.onnx", **settings).factor("b") == 6
    with pytest.raises(RepositoryError, match=f"cannot copy {scheme}://store/typo"):
        serve(at=f"{scheme}://store/typo", **settings)


@pytest.mark.parametrize(("address", "reason"), [("ftp://host/m", "cannot read ftp://"), ("hf://name", "OWNER/NAME")])
def test_a_bad_address_is_explained(serve, address, reason):
    with pytest.raises(RepositoryError, match=reason):
        serve(at=address)


@pytest.mark.slow
def test_a_model_from_the_hugging_face_hub(serve):
    served = serve(at="hf://Xenova/all-MiniLM-L6-v2")
    text = served.repository.get("all-MiniLM-L6-v2").text
    ids = np.array([text.tokenizer.encode("hello world").ids])
    outputs = served.infer("all-MiniLM-L6-v2", input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0)
    assert outputs["last_hidden_state"].shape == (1, 4, 384)
