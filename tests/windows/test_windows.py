from datetime import timedelta

import numpy as np
import pytest

from hybridpca import HybridPCAError, Window
from hybridpca.windows.panes import Panes
from hybridpca.windows.watermark import AFTER_ALL, BEFORE_ALL, Watermark


def play(size, slide, script):
    """`eN` is a row at tick N, and `wN` a watermark."""
    panes, windows, late = Panes(Window(f"{size}us", f"{slide}us"), set), {}, []
    for event in script.split():
        tick = int(event[1:])
        if event[0] == "w":
            windows |= {(start, end): set().union(*parts) for start, end, parts in panes.close(tick + 1)}
        elif tick < panes.earliest_open:
            late.append(tick)
        else:
            panes.at(tick).add(tick)
    return windows, late, len(panes)


@pytest.mark.parametrize(
    ("size", "slide", "script", "windows", "late"),
    [
        (10, 10, "e1 w8 e2 w9 e3 e9 e10 w19", {(0, 10): {1, 2}, (10, 20): {10}}, [3, 9]),
        (10, 5, "e6 w9 e7 e4 w14 e8", {(0, 10): {6}, (5, 15): {6, 7}}, [4, 8]),
        (10, 4, "e1 w99", {(-8, 2): {1}, (-4, 6): {1}, (0, 10): {1}}, []),
        (10, 10, "e-1 e0 w99", {(-10, 0): {-1}, (0, 10): {0}}, []),
    ],
)
def test_flink_windows(size, slide, script, windows, late):
    assert play(size, slide, script) == (windows, late, 0)


def test_a_long_gap_takes_no_time():
    windows, _, _ = play(2, 1, f"e0 e{10**15} w{AFTER_ALL}")
    assert len(windows) == 4


def test_the_watermark_trails_the_slowest_partition_and_never_goes_back():
    watermark = Watermark(2, out_of_order=5, idle_seconds=60)
    watermark.observe(0, 100, now=0)
    assert watermark.advance(59) == BEFORE_ALL
    watermark.observe(1, 40, now=59)
    assert watermark.advance(59) == 34
    watermark.observe(1, 20, now=59)
    assert watermark.advance(59) == 34


def test_an_idle_partition_is_passed_over_until_it_returns():
    #  seconds   0     50    60         70
    #  0:        100   200              300
    #  1:        10          (idle)     150
    watermark = Watermark(2, out_of_order=0, idle_seconds=60)
    for partition, tick, now in [(0, 100, 0), (1, 10, 0), (0, 200, 50)]:
        watermark.observe(partition, tick, now)
    assert (watermark.advance(59), watermark.advance(60)) == (9, 199)
    watermark.observe(1, 150, 70)
    watermark.observe(0, 300, 70)
    assert watermark.advance(70) == 199


def test_a_backlog_is_never_idle():
    watermark = Watermark(2, out_of_order=0, idle_seconds=60)
    watermark.observe(1, 10, 0, caught_up=False)
    watermark.observe(0, 500, 1000)
    assert watermark.advance(1000) == 9
    watermark.observe(1, None, 1000)
    assert (watermark.advance(1059), watermark.advance(1060)) == (9, 499)


@pytest.mark.parametrize("span", ["90s", "1.5min", "1min 30s", timedelta(seconds=90), np.timedelta64(90, "s")])
def test_spellings_of_a_duration(span):
    assert Window(span).size == 90_000_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((500,), "500rows"),
        (("5 parsecs",), "must be a duration"),
        (("0s",), "above zero"),
        (("1min", "5min"), "no longer than"),
        (("5min", "10rows"), "both in rows"),
        (("1d", "1s"), "86,400 panes"),
        (("5min", None, "3rows"), "out_of_order"),
    ],
)
def test_bad_windows_are_explained(arguments, message):
    with pytest.raises(HybridPCAError, match=message):
        Window(*arguments)
