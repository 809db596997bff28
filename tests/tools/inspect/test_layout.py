import itertools
import random

import pytest

from tensorkiln.tools.inspect.layout import lay_out


@pytest.mark.parametrize("seed", range(20))
def test_edges_go_down_and_nothing_overlaps(seed):
    draw = random.Random(seed)
    after = [draw.sample(range(box), min(box, draw.randint(0, 3))) for box in range(3 * seed)]
    layout = lay_out(after)
    boxes = list(zip(layout.ranks, layout.columns, strict=True))
    for (rank, column), (other_rank, other) in itertools.combinations(boxes, 2):
        assert rank != other_rank or abs(column - other) >= 1

    owners = {}
    for box, sources in enumerate(after):
        for source in sources:
            assert layout.ranks[source] < layout.ranks[box]
            lane = layout.lanes[source]
            for passed in range(layout.ranks[source] + 1, layout.ranks[box]):
                assert all(abs(lane - column) > 0.5 for rank, column in boxes if rank == passed)
                assert owners.setdefault((passed, lane), source) == source


def test_a_late_input_stands_just_above_its_reader():
    assert lay_out([[], [], [0], [2], [1, 3]]).ranks == [0, 2, 1, 2, 3]


def test_parallel_chains_do_not_cross():
    columns = lay_out([[], [0], [0], [2], [1], [3, 4]]).columns
    assert (columns[1], columns[2]) == (columns[4], columns[3])
