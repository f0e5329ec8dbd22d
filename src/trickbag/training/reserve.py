"""The part of a time budget that is kept back for scoring, the report and saving."""

from dataclasses import replace

from ..deadline import Deadline
from .work import Work

_SCORING_MARGIN = 1.1
_REPORT_SECONDS, _REPORT_IMAGES = 0.3, 24
_SECONDS_PER_ROW = 3e-5  # Of predictions.csv.
_SECONDS_PER_FILE = 5e-6  # In split.json.
_SECONDS_PER_LOGIT = 7e-8  # Mostly to fit the temperature.
MIN_STEPS = 5


def reserve_for_the_end(deadline: Deadline, work: Work, may_refuse: bool) -> Deadline:
    """Times a little scoring. A budget may be refused if it leaves no room to train beside the whole of it."""
    data, world = work.data, work.hardware.world
    an_image = work.seconds_to_score_an_image()
    scoring = _SCORING_MARGIN * an_image * (len(data.val) + len(data.test) + 2 * work.images_to_compare) / world.size
    a_row = _SECONDS_PER_ROW + _SECONDS_PER_LOGIT * len(data.classes)
    report = _REPORT_SECONDS + _REPORT_IMAGES * an_image + a_row * len(data.val)
    reserved = scoring + report + _SECONDS_PER_FILE * len(work.index.samples)
    if may_refuse:
        # A backward pass takes as long as two forward ones, and leaves out the frozen stages.
        passes = 1 + 2 * work.planned.cost.trained_share(work.choices["freeze"])
        steps = MIN_STEPS * passes * an_image * work.choices["batch_size"] / world.size
        world.on_main(lambda: deadline.require(reserved + steps, "a few steps and scoring"))
    return replace(deadline, reserved=reserved)
