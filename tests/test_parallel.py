import threading

import pytest
import torch

from trickbag.parallel import batch_threads


@pytest.fixture(autouse=True)
def _four_cores():
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(1)


def test_batches_run_side_by_side_on_a_share_of_the_cores_and_come_back_in_order():
    both = threading.Barrier(2, timeout=30)
    with batch_threads(3) as run:
        found = list(run(lambda number: (both.wait(), number, torch.get_num_threads())[1:], range(6)))
    assert found == [(number, 2) for number in range(6)]
    assert torch.get_num_threads() == 4


def test_an_error_reaches_the_caller_and_stops_the_rest():
    begun = []
    with batch_threads(2) as run, pytest.raises(ZeroDivisionError):
        list(run(lambda number: begun.append(number) or 1 / number, range(100)))
    assert len(begun) <= 3
