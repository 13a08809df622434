"""Monitor 2,000 generated sensors with a one-minute window, and find three planted faults.

python workflows/sensor_monitoring.py
"""

import numpy as np
import streamz

from hybridpca import Batch, Incident, Window

SENSORS, CAUSES, ROWS_A_SECOND, SECONDS = 2000, 12, 50, 600
START = np.datetime64("2026-05-01T10:00:00", "ms")
# The sensor, its first and last faulty second, and what it then reads.
FAULTS = {
    "jumps": (17, 200, 219, lambda reading, since: reading + 15),
    "drifts": (803, 320, 379, lambda reading, since: reading + since),
    "dies": (1490, 480, 509, lambda reading, since: 0),
}


def main() -> None:
    rng = np.random.default_rng(0)
    mixing, levels = rng.normal(size=(CAUSES, SENSORS)), rng.uniform(20, 100, SENSORS)
    source = streamz.Stream()
    # Put .rescale(...) first to learn on a cluster. In this process, a replay at full speed gives the same each time.
    with source.windowed_pca(CAUSES, Window("1min", out_of_order="0s"), standardize=True, monitor=True) as node:
        scored = node.scores.map(lambda scores: scores.alarm).sink_to_list()
        incidents = node.events.filter(lambda event: isinstance(event, Incident)).sink_to_list()
        for second in range(SECONDS):
            rows = levels + rng.normal(size=(ROWS_A_SECOND, CAUSES)) @ mixing
            rows += 0.3 * rng.standard_normal(rows.shape)
            for sensor, first, last, reads in FAULTS.values():
                if first <= second <= last:
                    rows[:, sensor] = reads(rows[:, sensor], second - first)
            offsets = 1000 * second + np.arange(ROWS_A_SECOND) * 1000 // ROWS_A_SECOND
            source.emit(Batch(rows.astype(np.float32), START + offsets))

    alarms, normal = np.concatenate(scored).reshape(SECONDS, -1), np.arange(SECONDS) > 60
    for name, (sensor, first, last, _) in FAULTS.items():
        normal[first : last + 1] = False
        began, ended = START + 1000 * first, START + 1000 * (last + 1)
        main = max((each for each in incidents if each.end >= began and each.start < ended), key=lambda each: each.rows)
        print(
            f"x{sensor} {name}: {alarms[first : last + 1].mean():.1%} of its rows detected, with a lasting alarm after "
            f"{max((main.start - began) / np.timedelta64(1, 's'), 0):.1f} s that blames {main.features[0]}"
        )
    print(f"False alarms: {alarms[normal].mean():.2%}")


if __name__ == "__main__":
    main()
