"""What a time budget keeps back for the end of a run."""

import time
from types import SimpleNamespace

import pytest

from trickbag import InputError
from trickbag.deadline import Deadline
from trickbag.distributed import SINGLE_PROCESS
from trickbag.models.structure import Cost
from trickbag.training.reserve import reserve_for_the_end


def reserve(classes, files, validation=50_000, seconds_an_image=0.0, freeze=0):
    """Of ten seconds, for a network whose first stage is nine tenths of its work."""
    work = SimpleNamespace(
        data=SimpleNamespace(val=range(validation), test=(), classes=range(classes)),
        index=SimpleNamespace(samples=range(files)),
        hardware=SimpleNamespace(world=SINGLE_PROCESS),
        choices={"batch_size": 64, "freeze": freeze},
        planned=SimpleNamespace(cost=Cost(10, 0, [0, 9], [0, 0], [0, 0.9])),
        images_to_compare=0,
        seconds_to_score_an_image=lambda: seconds_an_image,
    )
    return reserve_for_the_end(Deadline(time.monotonic(), 10), work, may_refuse=True).reserved


@pytest.mark.parametrize(("classes", "files"), [(5_000, 100_000), (2, 5_000_000)])
def test_many_classes_or_files_take_their_part_of_the_budget(classes, files):
    assert reserve(2, 100_000) < 3
    with pytest.raises(InputError, match="--time 10s is too short"):
        reserve(classes, files)


def test_frozen_stages_make_room_for_the_first_steps():
    """Five steps of 64 images take 9.6 s through the whole network, and 3.8 s with the stage frozen."""
    assert reserve(2, 100, validation=20, seconds_an_image=0.01, freeze=1) < 1
    with pytest.raises(InputError, match="too short"):
        reserve(2, 100, validation=20, seconds_an_image=0.01)
