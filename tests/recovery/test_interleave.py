import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hybridpca import Window
from hybridpca.sources.feeds import Chunk, Partition
from hybridpca.sources.ids import PLACE, Ids
from hybridpca.stream.interleave import Interleaver
from hybridpca.windows.watermark import AFTER_ALL

TIMES = st.lists(st.lists(st.integers(0, 60), min_size=1, max_size=30), min_size=2, max_size=4)


def chunk_of(partition, ticks, start, stop):
    places = np.arange(len(ticks))[start:stop]
    return Chunk(
        partition, np.zeros((len(places), 1)), np.array(ticks, "datetime64[us]")[places], Ids({PLACE: places}), stop
    )


def taken(window, ticks, random):
    """The partition and the place of each row, as it is taken while backlogs arrive in random chunks."""
    order, partitions, rows = Interleaver(window), {p: Partition(0) for p in range(len(ticks))}, []
    read = dict.fromkeys(partitions, 0)
    while unread := [p for p, state in partitions.items() if state.unread]:
        p = random.choice(unread)
        start, read[p] = read[p], min(read[p] + random.randint(1, 9), len(ticks[p]))
        partitions[p].add(chunk_of(p, ticks[p], start, read[p]))
        partitions[p].unread = read[p] < len(ticks[p])
        while chunks := list(order.next_chunks(partitions, AFTER_ALL, AFTER_ALL)):
            rows += [(chunk.partition, place) for chunk in chunks for place in chunk.ids.places.tolist()]
    assert sorted(rows) == [(p, place) for p, own in enumerate(ticks) for place in range(len(own))]
    return rows


@given(TIMES, st.randoms())
def test_panes_by_count_hold_the_earliest_rows(ticks, random):
    rows = taken(Window("7rows"), ticks, random)
    expected = sorted(rows, key=lambda row: (max(ticks[row[0]][: row[1] + 1]), *row))
    assert [set(rows[at : at + 7]) for at in range(0, len(rows), 7)] == [
        set(expected[at : at + 7]) for at in range(0, len(rows), 7)
    ]


@given(TIMES, st.randoms())
def test_no_partition_goes_on_past_a_window_that_another_has_yet_to_pass(ticks, random):
    rows = taken(Window("10us", out_of_order="3us"), ticks, random)
    passed = [(max(ticks[p][:place], default=-99) - 3) // 10 for p, place in rows]
    assert passed == sorted(passed)


def test_a_partition_waits_once_too_many_panes_are_open():
    order, partitions = Interleaver(Window("10us", out_of_order="0s")), {0: Partition(0)}
    partitions[0].add(chunk_of(0, list(range(100)), 0, 100))
    while list(order.next_chunks(partitions, AFTER_ALL, hold_from=30)):
        pass
    assert partitions[0].position == 31
