"""What a time budget keeps back for the end of a run."""

import time
from types import SimpleNamespace

import pytest

from trickbag import InputError
from trickbag.data.index import Sample
from trickbag.deadline import Deadline
from trickbag.distributed import SINGLE_PROCESS
from trickbag.models.structure import Cost
from trickbag.recipe import Recipe
from trickbag.training import fit


@pytest.fixture
def reserve(monkeypatch):
    """Of ten seconds, where a name takes 2 microseconds to write and the first stage is nine tenths of the work."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[-1])

    def reserved(files, validation, seconds_an_image, freeze=0):
        index = SimpleNamespace(samples=[Sample("a.png", "a")] * files, relative=lambda _: now.append(now[-1] + 2e-6))
        plan = SimpleNamespace(cost=Cost(10, 0, [0, 9], [0, 0], [0, 0.9]))
        task = SimpleNamespace(
            data=SimpleNamespace(val=range(validation), test=()),
            setup=SimpleNamespace(index=index, plan=plan, epochs_to_recover=0),
            hardware=SimpleNamespace(world=SINGLE_PROCESS),
            recipe=Recipe(batch_size=64, freeze=freeze),
            seconds_to_score_an_image=lambda: seconds_an_image,
            image_count=files - validation,
        )
        return fit.reserve_for_the_end(Deadline(now[-1], 10), task).reserved

    return reserved


@pytest.mark.parametrize(("files", "seconds_an_image"), [(100_000, 2e-4), (5_000_000, 1e-5)])
def test_slow_scoring_or_many_files_take_their_part_of_the_budget(reserve, files, seconds_an_image):
    assert 1 < reserve(100_000, 50_000, 1e-5) < 2
    with pytest.raises(InputError, match="--time 10s is too short"):
        reserve(files, 50_000, seconds_an_image)


def test_frozen_stages_make_room_for_the_first_steps(reserve):
    """Five steps of 64 images take 9.6 s through the whole network, and 3.8 s with the stage frozen."""
    assert reserve(100, 20, 0.01, freeze=1) < 1
    with pytest.raises(InputError, match="too short"):
        reserve(100, 20, 0.01)
