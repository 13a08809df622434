"""`hybridpca serve`, through a client that protoc makes from the committed .proto."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pandas as pd
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from hybridpca import HybridPCA, HybridPCAError, LiveModel, load_model, save_model
from tests.servers import certificate
from tests.serving.support import X, fitted, served
from tests.support import ROOT, command, python

FRAME = pd.DataFrame(X, columns=list("abcdef")).assign(kind=["p", "q"] * 100)
pytestmark = pytest.mark.usefixtures("in_folder")


@pytest.fixture(scope="module")
def proto(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proto")
    outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}", f"--descriptor_set_out={folder}/set"]
    python("-m", "grpc_tools.protoc", f"-I{ROOT}/hybridpca/serving", *outputs, "hybridpca.proto")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(folder), *sys.path])
        import hybridpca_pb2
        import hybridpca_pb2_grpc
    return SimpleNamespace(**vars(hybridpca_pb2), stub=hybridpca_pb2_grpc.ModelsStub, set=folder / "set")


@pytest.fixture(scope="module")
def server(tmp_path_factory, proto):
    folder = tmp_path_factory.mktemp("served")
    model = save_model(HybridPCA(3).fit(FRAME).model_, folder / "store")
    with served(folder, folder / "store", "--max-request-mb", 1) as job, channel_to(job) as channel:
        yield SimpleNamespace(
            model=model, calls=proto.stub(channel), channel=channel, url=job.url, store=folder / "store"
        )
        assert job.stop() == 0 and "Traceback" not in job.said


def channel_to(job, *options):
    return grpc.insecure_channel(job.url.removeprefix("grpc://"), [("grpc.enable_http_proxy", 0), *options])


def test_the_committed_descriptors_are_those_of_the_proto(proto):
    assert proto.set.read_bytes() == (ROOT / "hybridpca/serving/hybridpca.binpb").read_bytes(), "run: make proto"


def test_it_listens_on_loopback_and_is_healthy(server):
    assert server.url.startswith("grpc://127.0.0.1:")
    for service in ("", "hybridpca.v1.Models"):
        reply = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == reply.SERVING


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_matrices_are_transformed_from_many_threads(server, proto, dtype):
    rows = np.ascontiguousarray(server.model.features.rows(FRAME, None), dtype)
    request = proto.Rows(matrix={"columns": rows.shape[1], dtype: rows.tobytes()})
    with ThreadPoolExecutor(8) as threads:
        for reply in threads.map(server.calls.Transform, [request] * 30):
            found = np.frombuffer(getattr(reply.components, dtype), dtype).reshape(-1, reply.components.columns)
            assert reply.version == 1 and np.array_equal(found, server.model.transform(rows))


def test_records_are_scored_by_name(server, proto):
    records = FRAME[:3].assign(b=[0.1, 50, None])
    reply = server.calls.Score(proto.Rows(json=json.dumps(json.loads(records.iloc[:, ::-1].to_json(orient="records")))))
    expected = server.model.score(records)
    for name in ("spe", "t2", "score", "alarm"):
        np.testing.assert_allclose(getattr(reply, name), getattr(expected, name), rtol=1e-6)
    assert list(reply.top_features) == [1] and reply.top_features[1].names[0] == "b"


@pytest.mark.parametrize(
    ("rows", "code", "message"),
    [
        ({}, "INVALID_ARGUMENT", "has no rows"),
        ({"matrix": {"columns": 3, "float32": bytes(8)}}, "INVALID_ARGUMENT", "no whole rows"),
        ({"matrix": {"columns": 2, "float32": bytes(8)}}, "INVALID_ARGUMENT", "2 features"),
        ({"json": "[1"}, "INVALID_ARGUMENT", "not valid JSON"),
        ({"json": "[[1]]"}, "INVALID_ARGUMENT", "array of objects"),
        ({"json": '[{"a": 1}]'}, "INVALID_ARGUMENT", "lacks the feature 'b'"),
        ({"json": json.dumps([dict.fromkeys(FRAME, (1, 2))])}, "INVALID_ARGUMENT", ""),
        ({"matrix": {"columns": 9, "float32": bytes(36 * 30_000)}}, "RESOURCE_EXHAUSTED", "larger than max"),
    ],
)
def test_bad_requests_are_refused(server, proto, rows, code, message):
    with pytest.raises(grpc.RpcError) as refused:
        server.calls.Score(proto.Rows(**rows))
    assert refused.value.code().name == code and message in refused.value.details()


def test_a_taken_port_is_an_error(server):
    with pytest.raises(HybridPCAError, match="Cannot listen on"):
        command("serve", server.store, "--port", server.url.rpartition(":")[2])


def test_slow_subscribers_hold_up_nobody_and_skip_to_the_newest(tmp_path, proto):
    model = save_model(fitted(0, 250), "store")
    with served(tmp_path, "store") as job, LiveModel(job.url) as live:
        with channel_to(job, ("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)) as channel:
            stalled = [proto.stub(channel).Watch(proto.WatchRequest()) for _ in range(40)]
            assert {next(stream).version for stream in stalled} == {1}
            for _ in range(30):
                live.wait_for(save_model(model, "store").version, 10)
            got = [next(stalled[0]).version]
            while got[-1] < 31:
                got.append((last := next(stalled[0])).version)
        assert len(got) < 10 and last.npz == (tmp_path / "store/models/0000000031.npz").read_bytes()


@pytest.mark.parametrize(("tls", "token"), [(False, ""), (False, "t"), (True, "")])
def test_another_address_needs_tls_and_a_token(monkeypatch, tls, token):
    monkeypatch.setenv("HYBRIDPCA_TOKEN", token)
    with pytest.raises(HybridPCAError, match="needs TLS and a token"):
        command("serve", "store", "--host", "0.0.0.0", *["--tls-cert", "a", "--tls-key", "b"] * tls)


def test_tls_and_a_token(tmp_path, proto):
    certified, key = certificate(tmp_path)
    save_model(fitted(1), "store")
    with served(tmp_path, "store", "--tls-cert", certified, "--tls-key", key, env={"HYBRIDPCA_TOKEN": "s3same"}) as job:
        with LiveModel(job.url, token="s3same", ca=certified) as live:
            assert np.array_equal(live.model.mean, load_model("store").mean)
        for token in (None, "wrong"):
            with pytest.raises(HybridPCAError, match="token is missing or wrong"):
                LiveModel(job.url, token=token, ca=certified)
        with pytest.raises(HybridPCAError, match="for TLS, `ca`"):
            LiveModel(job.url, token="s3same", wait=0.5)
        credentials = grpc.ssl_channel_credentials(certified.read_bytes())
        with grpc.secure_channel(job.url[7:], credentials, [("grpc.enable_http_proxy", 0)]) as channel:
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                proto.stub(channel).Score(proto.Rows())
        assert "s3same" not in job.said
