"""Real servers on loopback, which can be killed and started again. The tests and the benchmarks share them."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import urlencode

ROOT = Path(__file__).parent.parent
KAFKA_JARS = ROOT / ".kafka"
INSTALL = "`make test` installs it if micromamba, mamba or conda is there"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} did not come about in {seconds} s"
        time.sleep(0.05)
    return result


def certificate(folder):
    """A self-signed one for 127.0.0.1, and its key."""
    certified, key = Path(folder, "certificate.pem"), Path(folder, "key.pem")
    subject = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certified, *subject]
    subprocess.run(command, check=True, capture_output=True)
    return certified, key


class Server:
    """A process, with its output in a file."""

    def __init__(self, command, log, env=None):
        self.command, self.log, self.env = list(map(str, command)), Path(log), env or {}
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, env={**os.environ, **self.env}, stdout=log, stderr=log)
        eventually(self._up, 90, f"{self.command[0]}'s start")

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def ready(self):
        return True

    def _up(self):
        assert self.process.poll() is None, self.log.read_text()[-3000:]
        return self.ready()


class Prometheus(Server):
    """Scrapes one port, as the job `pumps`."""

    def __init__(self, program, folder, port):
        self.address = f"127.0.0.1:{free_port()}"
        scrape = {"job_name": "pumps", "scrape_interval": "1s", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
        (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
        files = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/series"]
        super().__init__([program, *files, f"--web.listen-address={self.address}"], folder / "prometheus.log")

    def ready(self):
        with suppress(OSError), urllib.request.urlopen(f"http://{self.address}/-/ready", timeout=1):
            return True

    def query(self, query):
        with urllib.request.urlopen(f"http://{self.address}/api/v1/query?{urlencode({'query': query})}") as reply:
            return [float(series["value"][1]) for series in json.load(reply)["data"]["result"]]


class Minio(Server):
    @staticmethod
    def lack():
        return None if shutil.which("minio") else f"minio is not on PATH; {INSTALL}"

    def __init__(self, folder, env=None):
        address, key, secret = f"127.0.0.1:{free_port()}", "testkey", "testsecret123"
        offline = {"MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_BROWSER": "off"}
        offline |= env or {}
        command = ["minio", "server", folder / "data", "--address", address, "--certs-dir", folder / "certs", "--quiet"]
        super().__init__(command, folder / "log", {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret, **offline})
        self.options = {"endpoint_url": f"http://{address}", "key": key, "secret": secret}
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{address}",
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def ready(self):
        with (
            suppress(OSError),
            urllib.request.urlopen(f"{self.options['endpoint_url']}/minio/health/cluster", timeout=1),
        ):
            return True

    def bucket(self):
        import s3fs

        s3fs.S3FileSystem(**self.options).mkdir(name := uuid.uuid4().hex)
        return f"s3://{name}"


class Redis(Server):
    """It keeps nothing through a restart."""

    @staticmethod
    def lack():
        return None if shutil.which("redis-server") else f"redis-server is not on PATH; {INSTALL}"

    def __init__(self, folder, *options, password=None):
        import redis

        self.port = free_port()
        self.client = redis.Redis("127.0.0.1", self.port, password=password, retry=None)
        plain = ["--bind", "127.0.0.1", "--port", self.port, "--save", "", "--appendonly", "no", "--dir", folder]
        super().__init__(["redis-server", *plain, "--requirepass", password or "", *options], folder / "redis.log")

    def ready(self):
        import redis

        with suppress(redis.ConnectionError):
            return self.client.ping()

    def url(self, name="pca"):
        return f"redis://127.0.0.1:{self.port}/{name}"


class Kafka(Server):
    """One KRaft node. Beside its plain listener it has one for SASL over TLS, which `secure_options` open."""

    @staticmethod
    def lack():
        """Maven fetches the broker the first time."""
        needed = ["java", "openssl", *["mvn"] * (not KAFKA_JARS.is_dir())]
        if absent := [program for program in needed if shutil.which(program) is None]:
            return f"the Kafka broker needs {absent[0]} on PATH"
        if not KAFKA_JARS.is_dir():
            with tempfile.TemporaryDirectory(dir=ROOT, prefix=".kafka-") as aside:
                goal = ["validate", "dependency:copy-dependencies", f"-DoutputDirectory={aside}/jars"]
                done = subprocess.run(
                    ["mvn", "-B", "-q", "-f", ROOT / "tests/kafka-broker.pom.xml", *goal],
                    capture_output=True,
                    text=True,
                )
                if done.returncode:
                    return f"Maven could not fetch the Kafka broker: {done.stdout[-500:]}"
                # Another process may have been quicker.
                with suppress(OSError):
                    os.rename(f"{aside}/jars", KAFKA_JARS)
        return None

    def __init__(self, folder, host="127.0.0.1", node=1, controller=None, prefix=(), fast=False):
        """With `controller`, the address of another node's, it joins that cluster. A `fast` one is slower to start."""
        plain, secure, own = (f"{host}:{free_port()}" for _ in range(3))
        self.address, self.secure_address, self.controller = plain, secure, controller or own
        certified, key = certificate(folder)
        Path(folder, "keystore.pem").write_text(key.read_text() + certified.read_text())
        self.secure_options = {
            "security.protocol": "SASL_SSL",
            "sasl.mechanism": "PLAIN",
            "sasl.username": "tester",
            "sasl.password": "testsecret123",
            "ssl.ca.location": str(certified),
        }
        login = 'org.apache.kafka.common.security.plain.PlainLoginModule required user_tester="testsecret123";'
        listeners = f"PLAINTEXT://{plain},SASL_SSL://{secure}"
        settings = {
            "node.id": node,
            "process.roles": "broker" if controller else "broker,controller",
            "controller.quorum.voters": f"1@{self.controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": listeners if controller else f"{listeners},CONTROLLER://{own}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": login,
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": folder / "keystore.pem",
            "log.dirs": folder / "data",
            "auto.create.topics.enable": "false",
            **dict.fromkeys(("offsets.topic.replication.factor", "offsets.topic.num.partitions"), 1),
            **{f"transaction.state.log.{name}": 1 for name in ("replication.factor", "min.isr", "num.partitions")},
            # So that compaction, retention and a restart after a kill take moments.
            "log.cleaner.backoff.ms": 200,
            "log.retention.check.interval.ms": 5000,
            "log.segment.delete.delay.ms": 0,
            "broker.session.timeout.ms": 2000,
            "broker.heartbeat.interval.ms": 300,
        }
        file = Path(folder, "server.properties")
        file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        java = [*prefix, "java", "-Xmx768m", "-XX:+UseSerialGC", "-cp", f"{KAFKA_JARS}/*"]
        java += [] if fast else ["-XX:TieredStopAtLevel=1"]
        formatting = ["kafka.tools.StorageTool", "format", "-t", "aHlicmlkcGNhLXRlc3RzIQ", "-c", file]
        subprocess.run([*java, *formatting], check=True, capture_output=True)
        super().__init__([*java, "kafka.Kafka", file], folder / "log")
        self._node = node

    def config(self, **settings):
        return {"bootstrap.servers": self.address, "log_level": 0} | {
            name.replace("_", "."): value for name, value in settings.items()
        }

    @cached_property
    def admin(self):
        from confluent_kafka.admin import AdminClient

        return AdminClient(self.config(reconnect_backoff_max_ms=200))

    def ready(self):
        from confluent_kafka import KafkaException

        with suppress(KafkaException):
            return self._node in self.admin.list_topics(timeout=1).brokers

    def topic(self, partitions=1, leaders=None, name=None, **settings):
        """The name of a new topic. It keeps its messages, though the tests give them times long past."""
        from confluent_kafka.admin import NewTopic

        name = name or f"t{uuid.uuid4().hex[:12]}"
        config = {key.replace("_", "."): str(value) for key, value in settings.items()}
        placing = {"replica_assignment": [[node] for node in leaders]} if leaders else {}
        self.admin.create_topics([NewTopic(name, partitions, config={"retention.ms": "-1"} | config, **placing)])[
            name
        ].result()
        eventually(lambda: len(self.admin.list_topics(name, timeout=5).topics[name].partitions) == partitions)
        return name

    def url(self, topic):
        return f"kafka://{self.address}/{topic}"

    def producer(self, **settings):
        from confluent_kafka import Producer

        return Producer(self.config(enable_idempotence=True, **settings))

    def send(self, topic, values, partition=0, keys=None, milliseconds=None, producer=None):
        producer = producer or self.producer()
        for index, value in enumerate(values):
            where = int(partition if isinstance(partition, int) else partition[index])
            stamp = 0 if milliseconds is None else int(milliseconds[index])
            if index % 1000 == 999 and len(producer) > 5000:
                producer.flush()
            producer.produce(topic, value, keys and keys[index], where, timestamp=stamp)
        assert producer.flush(90) == 0

    def read(self, topic):
        """All the committed messages."""
        from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

        settings = {"group_id": "tests", "enable_partition_eof": True, "isolation_level": "read_committed"}
        consumer, messages = Consumer(self.config(**settings, enable_auto_commit=False, fetch_wait_max_ms=10)), []
        left = set(consumer.list_topics(topic, timeout=30).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in left])
        while left:
            for message in consumer.consume(10_000, 0.05):
                left.discard(message.partition()) if message.error() else messages.append(message)
        consumer.close()
        return messages


class Scheduler(Server):
    """A Dask scheduler in a process of its own."""

    def __init__(self, folder, host="127.0.0.1", protocol="tcp", env=None):
        self._listening, self._folder = (host, free_port()), folder
        self.address = f"{protocol}://{host}:{self._listening[1]}"
        quiet = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "distributed.cli.dask_scheduler", "--host", self.address, *quiet]
        super().__init__(command, folder / "scheduler.log", env)

    def ready(self):
        with suppress(OSError), socket.create_connection(self._listening, 1):
            return True

    def worker(self, host="127.0.0.1", prefix=()):
        """Not yet started."""
        options = ["--host", host, "--no-nanny", "--nthreads", 1, "--memory-limit", "8GB", "--no-dashboard"]
        command = [*prefix, sys.executable, "-m", "distributed.cli.dask_worker", self.address, *options]
        return Server([*command, "--dashboard-address", "127.0.0.1:0"], self._folder / "workers.log", self.env)
