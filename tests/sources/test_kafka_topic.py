from concurrent.futures import wait

import pytest
from confluent_kafka import KafkaError

from hybridpca.errors import BrokerOutageError
from hybridpca.sources import kafka_topic
from tests.servers import free_port


def test_a_refusal_is_named_though_the_news_that_all_brokers_are_down_came_first(monkeypatch):
    brokers = kafka_topic.Brokers(kafka_topic.Topic.at(f"kafka://127.0.0.1:{free_port()}/rows", None))

    def wait_in_an_outage(*args):
        brokers._trouble.setdefault("_ALL_BROKERS_DOWN", KafkaError(KafkaError._ALL_BROKERS_DOWN))
        return wait(*args)

    monkeypatch.setattr(kafka_topic, "wait", wait_in_an_outage)
    monkeypatch.setattr(kafka_topic, "ANSWER_SECONDS", 2)
    with pytest.raises(BrokerOutageError, match="Connection refused"):
        brokers.describe()
