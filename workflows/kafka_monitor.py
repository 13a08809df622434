"""Monitor a Kafka topic. Kill it at any moment: run again, it goes on where it was, and repeats no row.

python workflows/kafka_monitor.py kafka://host:9092/sensors s3://bucket/pca kafka://host:9092/reduced --alarms -
"""

import argparse

import streamz

from hybridpca import Window


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("topic", "store", "out"):
        parser.add_argument(name)
    parser.add_argument("--alarms", help="kafka://host:port/topic, a .jsonl file, or - for standard output")
    parser.add_argument("--until-caught-up", action="store_true")
    given = parser.parse_args()

    source = streamz.Stream.follow(given.topic, until_caught_up=given.until_caught_up)
    node = source.rescale().windowed_pca(0.95, Window("5min", "1min"), standardize=True, monitor=True)
    node.sink_to_snapshots(given.store)
    node.sink_to_rows(given.out, alarms=given.alarms)
    source.run()
    print(node.counts)


if __name__ == "__main__":
    main()
