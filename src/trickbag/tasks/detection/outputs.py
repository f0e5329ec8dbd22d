"""A detector's output. An answer has a row of left, top, right, bottom, score and class for each box."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ...data.annotations.samples import Boxed
from ..dense.outputs import DenseOutputs

MIN_SCORE = 0.5  # Of the boxes that are shown. Scoring uses all.
_MATCHING_IOU = 0.5
_DIFFICULT, _CROWD = 0, -1
_PAIRS_AT_ONCE = 10**6  # Of boxes, in one matrix of overlaps.
_OVERLAPS = 10  # COCO's, from 0.5 to 0.95.


class BoxResult(NamedTuple):
    found: np.ndarray
    true: np.ndarray  # The score is 1, `_DIFFICULT` or `_CROWD`.


class Boxes(DenseOutputs):
    model_noun, answer_key, min_classes, default_min_score = "detector", "boxes", 1, MIN_SCORE
    metric, metric_title = "map", "mAP"
    onnx_output = "boxes", "rows of left, top, right, bottom, score and class, in the input's pixels; spare rows are 0"
    onnx_takes_batches, int8_obstacle = False, "a detector's coordinates need more than 256 levels"

    def answer(self, output: np.ndarray, shape: tuple[int, int], min_score: float | None = None) -> np.ndarray:
        rows = output.astype(float)
        rows = rows[(rows[:, 4] > 0) & (rows[:, 4] >= (min_score or 0)) & np.isfinite(rows).all(1)]
        top, left, height, width = self.metadata.preprocess.placement(shape) * np.tile(self.metadata.preprocess.size, 2)
        shares = (rows[:, :4].reshape(-1, 2, 2) - (left, top)) / (width, height)
        rows[:, :4] = (shares.clip(0, 1) * shape[::-1]).reshape(-1, 4)
        return rows[(rows[:, 2:4] > rows[:, :2]).all(1)]

    def truth(self, sample: Boxed) -> np.ndarray:
        rows = [
            (*box.corners, _CROWD if box.crowd else _DIFFICULT if box.difficult else 1, self.numbers[box.label])
            for box in sample.boxes
        ]
        return np.array(rows, dtype=float).reshape(-1, 6)

    def decisions(self, output: np.ndarray) -> np.ndarray:
        """A row without a sure box counts as a class of its own."""
        return np.sort(((output[:, 5] + 1) * (output[:, 4] >= MIN_SCORE)).astype(np.int32))

    def stable_values(self, output: np.ndarray) -> np.ndarray:
        """Only the mean score, since boxes whose scores nearly tie may change places."""
        return output[:, 4].mean()

    @classmethod
    def describe_scores(cls, scores: Mapping[str, Any]) -> str:
        return "{map50:.2f}% mAP50 and {map:.2f}% mAP on {images:,} images".format_map(scores)

    @classmethod
    def describe_prediction(cls, prediction: Mapping[str, Any]) -> list[list[str]]:
        boxes = prediction["boxes"]
        rows = [[box["label"], f"{box['score']:.3f}", *(f"{at:.0f}" for at in box["box"])] for box in boxes]
        return rows or [["nothing found"]]

    def from_batch(self, labels: np.ndarray) -> np.ndarray:
        rows = labels[labels[:, 4] > 0]
        return np.column_stack([rows[:, :4], np.ones(len(rows)), rows[:, 4] - 1])

    def compare(self, output: np.ndarray, sample: Boxed) -> BoxResult:
        return BoxResult(self.answer(output, sample.shape), self.truth(sample))

    def scores(self, results: Sequence[BoxResult]) -> dict[str, Any]:
        found = _by_class([result.found for result in results], len(self.classes))
        true = _by_class([result.true for result in results], len(self.classes))
        counts = np.array([np.count_nonzero(rows[:, 4] > 0) for rows in true])
        # A class without true boxes has no precision, and no part in the mean.
        aps = np.zeros((len(self.classes), _OVERLAPS))
        for at in np.flatnonzero(counts):
            aps[at] = _average_precisions(found[at], true[at])
        by_class = {"ap": aps.mean(1), "ap50": aps[:, 0], "ap75": aps[:, 5]}
        per_class = {
            name: {key: 100 * float(values[at]) if counts[at] else None for key, values in by_class.items()}
            | {"boxes": int(counts[at])}
            for at, name in enumerate(self.classes)
        }
        means = {f"m{key}": 100 * float(ap[counts > 0].mean()) if counts.any() else 0.0 for key, ap in by_class.items()}
        return means | {"images": len(results), "boxes": int(counts.sum()), "per_class": per_class}

    def image_scores(self, result: BoxResult) -> dict[str, Any]:
        found, true = result.found[result.found[:, 4] >= MIN_SCORE], result.true
        counts, is_open, extra = true[:, 4] > 0, np.ones(len(true), dtype=bool), 0
        for box in found:
            overlap = _overlaps(box[None], true)[0] * (true[:, 5] == box[5]) * is_open
            if overlap.max(initial=0) < _MATCHING_IOU:
                extra += 1
            elif (overlap * counts).max() >= _MATCHING_IOU:
                is_open[(overlap * counts).argmax()] = False
        missed = int(counts[is_open].sum())
        return {"boxes": int(counts.sum()), "missed": missed, "extra": extra, "errors": missed + extra}

    def as_json(self, answer: np.ndarray) -> dict[str, Any]:
        rows = ((self.classes[int(number)], score, box) for *box, score, number in answer.tolist())
        boxes = [{"label": name, "score": score, "box": [round(at, 2) for at in box]} for name, score, box in rows]
        return {"boxes": boxes}

    def draw(self, image: Image.Image, answer: np.ndarray, shape: tuple[int, int]) -> Image.Image:
        image = image.copy()
        pen, line = ImageDraw.Draw(image), max(1, round(max(image.size) / 320))
        font = ImageFont.load_default(max(10, max(image.size) // 50))
        for *corners, score, number in answer[::-1].tolist():
            left, top, right, bottom = np.multiply(corners, image.width / shape[1])
            colour = self.colour(int(number))
            pen.rectangle((left, top, right, bottom), outline=colour, width=line)
            text = " ".join(self.classes[int(number)].split())[:40] + (f" {score:.2f}" if 0 < score < 1 else "")
            *_, text_width, text_height = pen.textbbox((0, 0), text, font)
            if right - left >= text_width / 3:  # Else the names would hide the boxes; their colours tell.
                left, top = max(0, min(left, image.width - text_width - 2)), max(0, top - text_height - 1)
                pen.rectangle((left, top, left + text_width + 2, top + text_height + 1), fill=colour)
                pen.text((left + 1, top), text, "black", font)
        return image


def _by_class(answers: list[np.ndarray], class_count: int) -> list[np.ndarray]:
    """Each class's boxes, with their image's number in place of the class."""
    rows = np.concatenate(answers)
    classes = rows[:, 5].astype(int)
    rows[:, 5] = np.repeat(np.arange(len(answers)), list(map(len, answers)))
    ends = np.bincount(classes, minlength=class_count).cumsum()
    return np.split(rows[np.argsort(classes, kind="stable")], ends[:-1])


def _overlaps(found: np.ndarray, true: np.ndarray) -> np.ndarray:
    """The IoU of each pair; with a crowd, the share of the found box that lies in it."""
    found = found[:, None]
    sides = (np.minimum(true[:, at + 2], found[..., at + 2]) - np.maximum(true[:, at], found[..., at]) for at in (0, 1))
    width, height = (side.clip(0) for side in sides)
    own, other = ((rows[..., 2:4] - rows[..., :2]).prod(-1) for rows in (found, true))
    return width * height / np.where(true[:, 4] == _CROWD, own, own + other - width * height)


def _split_crowded_images(found: np.ndarray, true: np.ndarray) -> None:
    """COCO's code compares all pairs in an image, so each cluster of overlapping boxes becomes an image of its own."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = int(max(rows[:, 5].max(initial=0) for rows in (found, true))) + 1
    sizes = [np.bincount(rows[:, 5].astype(int), minlength=count) for rows in (found, true)]
    for image in np.flatnonzero(sizes[0] * sizes[1] > _PAIRS_AT_ONCE):
        ours, theirs = (np.flatnonzero(rows[:, 5] == image) for rows in (found, true))
        step, total = max(1, _PAIRS_AT_ONCE // len(theirs)), len(ours) + len(theirs)
        near = (
            np.argwhere(_overlaps(found[ours[at : at + step]], true[theirs]) > _MATCHING_IOU - 1e-6)
            + np.array([at, len(ours)])
            for at in range(0, len(ours), step)
        )
        pairs = np.concatenate(list(near))
        clusters, cluster_of = connected_components(coo_array((np.ones(len(pairs)), tuple(pairs.T)), (total, total)))
        found[ours, 5], true[theirs, 5] = np.split(count + cluster_of, [len(ours)])
        count += clusters


def _average_precisions(found: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Of one class, at each overlap. Given all classes at once, COCO's code would visit each in every image."""
    from faster_coco_eval import COCO, COCOeval_faster

    if len(found) * len(true) > _PAIRS_AT_ONCE:
        _split_crowded_images(found, true)
    images = [{"id": int(image)} for image in np.union1d(found[:, 5], true[:, 5])]

    def as_coco(rows: np.ndarray) -> COCO:
        boxes = [
            {"id": number, "image_id": int(image), "category_id": 0, "score": score, "iscrowd": int(score == _CROWD)}
            | {"bbox": [left, top, right - left, bottom - top], "area": 3.0 if score == _DIFFICULT else 1.0}
            for number, (left, top, right, bottom, score, image) in enumerate(rows.tolist(), 1)
        ]
        return COCO({"images": images, "categories": [{"id": 0}], "annotations": boxes})

    evaluation = COCOeval_faster(as_coco(true), as_coco(found), "bbox")
    # A box outside the range of areas is matched by IoU and then ignored, as a difficult one should be.
    evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 2]], ["all"]
    evaluation.params.maxDets = [max(1, len(found))]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][:, :, 0, 0, 0].mean(1)
