"""What a time budget keeps back for the end of a run."""

import time
from types import SimpleNamespace

import pytest

from trickbag import InputError
from trickbag.deadline import Deadline
from trickbag.team import ALONE
from trickbag.training.reserve import reserve_for_the_end


def reserve(classes, files):
    """Of ten seconds, for 50,000 validation images and a network that takes no time."""
    work = SimpleNamespace(
        data=SimpleNamespace(val=range(50_000), test=(), classes=range(classes)),
        index=SimpleNamespace(samples=range(files)),
        hardware=SimpleNamespace(team=ALONE),
        choices={"batch_size": 64},
        seconds_to_score_an_image=float,
    )
    return reserve_for_the_end(Deadline(time.monotonic(), 10), work, may_refuse=True).reserved


@pytest.mark.parametrize(("classes", "files"), [(5_000, 100_000), (2, 5_000_000)])
def test_many_classes_or_files_take_their_part_of_the_budget(classes, files):
    assert reserve(2, 100_000) < 3
    with pytest.raises(InputError, match="--time 10s is too short"):
        reserve(classes, files)
