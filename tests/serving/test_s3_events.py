"""MinIO's own bucket events, through the Lambda handler, to a consumer in another process."""

import json
import random
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import s3fs

from hybridpca import HybridPCAError, roll_back, save_model
from hybridpca.serving.s3_events import handler
from tests.conftest import started
from tests.servers import Minio, Server, eventually
from tests.serving.support import fitted

CONSUMER = """
import sys, numpy as np, hybridpca
live = hybridpca.LiveModel(sys.argv[1], wait=60)
for version in (1, 2, 3):
    print(live.wait_for(version, 60).score(np.ones(6)).spe, flush=True)
"""


@pytest.fixture
def hook():
    """Stands where Lambda would, and keeps the events."""

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            handler(event := json.loads(self.rfile.read(int(self.headers["Content-Length"]))), None)
            server.events.append(event)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        server.events = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_bucket_events_bring_each_model_to_a_consumer(tmp_path, hook, redis, monkeypatch):
    notify = {"ENABLE": "on", "ENDPOINT": f"http://127.0.0.1:{hook.server_port}"}
    env = {f"MINIO_NOTIFY_WEBHOOK_{name}_HOOK": value for name, value in notify.items()}
    consumer = Server([sys.executable, "-c", CONSUMER, redis.url()], tmp_path / "said")
    with started(Minio, tmp_path, env=env) as minio, consumer:
        store = f"{(bucket := minio.bucket())}/my pumps+é"
        for name, value in (minio.environment | {"HYBRIDPCA_STORE": store, "HYBRIDPCA_REDIS": redis.url()}).items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        rule = {"QueueConfigurations": [{"QueueArn": "arn:minio:sqs::HOOK:webhook", "Events": ["s3:ObjectCreated:*"]}]}
        s3fs.S3FileSystem(**minio.options).call_s3(
            "put_bucket_notification_configuration", Bucket=bucket[5:], NotificationConfiguration=rule
        )
        save_model(fitted(5), f"{bucket}/another store")
        steps = (
            lambda: save_model(fitted(1), store),
            lambda: save_model(fitted(2), store),
            lambda: roll_back(store, 1),
        )
        for step in steps:
            version = step().version
            eventually(lambda: consumer.log.read_text().count("\n") == version)  # noqa: B023
        assert list(map(float, consumer.log.read_text().split())) == [
            fitted(n).score(np.ones(6)).spe for n in (1, 2, 1)
        ]

        save_model(fitted(3), store)
        save_model(fitted(4), store, key="a b/c")
        eventually(lambda: redis.client.hget("pca:model:a b/c", "version") == b"1")
        for event in random.Random(0).sample(hook.events * 2, 2 * len(hook.events)):
            assert handler(event) == {"updated": []}
        assert redis.client.hget("pca:model", "version") == b"3"
        assert handler({"Event": "s3:TestEvent"}) == {"updated": []}
    s3fs.S3FileSystem.clear_instance_cache()


def test_a_missing_setting_is_named(monkeypatch):
    monkeypatch.delenv("HYBRIDPCA_STORE", raising=False)
    with pytest.raises(HybridPCAError, match=r"\$HYBRIDPCA_STORE is not set"):
        handler({})
