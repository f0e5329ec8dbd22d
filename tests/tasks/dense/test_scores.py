"""mAP against pycocotools, and mIoU against scikit-learn."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from rectangles import make_masks
from sklearn.metrics import accuracy_score, jaccard_score

import trickbag
from trickbag.data.preprocess import Preprocess
from trickbag.runs.metadata import Metadata
from trickbag.tasks.detection.outputs import Boxes, BoxResult
from trickbag.tasks.segmentation.outputs import Masks

BOXES = Boxes(Metadata(["a", "b", "c", "absent"], Preprocess((100, 100), "pad"), task="detect"))


def pycocotools(truth, found):
    true = COCO()
    true.dataset = truth | {"info": {}}
    for box in truth["annotations"]:
        box |= {"area": box["bbox"][2] * box["bbox"][3], "iscrowd": box.get("iscrowd", 0)}
    true.createIndex()
    evaluation = COCOeval(true, true.loadRes(found), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[:3], 100 * evaluation.eval["precision"][..., 0, -1].mean((0, 1))


def sized(corners):
    return [*corners[:2], corners[2] - corners[0], corners[3] - corners[1]]


def random_findings(count):
    rng, findings = np.random.default_rng(0), []
    for _ in range(count):
        corners = rng.uniform(0, 60, (boxes := rng.integers(6), 2))
        true = np.column_stack(
            [
                corners,
                corners + rng.uniform(15, 40, (boxes, 2)),
                np.sign(rng.random(boxes) - 0.2),
                rng.integers(3, size=boxes),
            ]
        )
        found = true[rng.integers(boxes, size=2 * boxes)] if boxes else np.array([[1, 1, 9, 9, 0, 3.0]])
        found[:, :4] += rng.normal(0, 2, (len(found), 4))
        found[:, 4] = rng.uniform(0.01, 1, len(found))
        findings.append(BoxResult(found, true))
    return findings


def test_map_with_crowds_empty_images_and_an_absent_class_equals_pycocotools():
    findings = random_findings(40)
    found, true = (
        [
            {"image_id": image, "category_id": int(row[5]), "bbox": sized(row), "score": row[4], "iscrowd": row[4] < 0}
            for image, finding in enumerate(findings)
            for row in finding[side].tolist()
        ]
        for side in (0, 1)
    )
    truth = {"images": [{"id": n} for n in range(40)], "categories": [{"id": n} for n in range(4)]}
    means, by_class = pycocotools(truth | {"annotations": [box | {"id": n} for n, box in enumerate(true, 1)]}, found)
    scores = BOXES.scores(findings)
    assert 10 < scores["map"] < 90
    assert [scores["map"], scores["map50"], scores["map75"]] == pytest.approx(means)
    assert [row["ap"] for row in scores["per_class"].values()] == pytest.approx([*by_class[:3], None])


def test_classes_that_never_meet_are_scored_apart_however_many_there_are():
    """100 million pairs of an image and a class, which must not be visited."""
    many = Boxes(Metadata(list(map(str, range(10_000))), BOXES.metadata.preprocess, task="detect"))
    true = np.array([[0, 0, 8, 8, 1, 9_999.0]])
    nothing, confused = BoxResult(true[:0], true[:0]), BoxResult(true, true - [0, 0, 0, 0, 0, 1])
    scores = many.scores([BoxResult(true, true), confused] + [nothing] * 10_000)
    assert (scores["map"], scores["per_class"]["9998"]["ap"]) == pytest.approx((50, 0))


def test_finding_nothing_scores_zero_and_over_a_hundred_boxes_all_count():
    true = np.array([[n * 10, 0, n * 10 + 8, 8, 1, 0] for n in range(150)], dtype=float)
    assert BOXES.scores([BoxResult(true[:0], true)])["map"] == 0
    assert BOXES.scores([BoxResult(true, true)])["map"] == pytest.approx(100)
    assert BOXES.image_scores(BoxResult(true[[0, 0, 1]], true)) == {
        "boxes": 150,
        "missed": 148,
        "extra": 1,
        "errors": 149,
    }


def test_boxes_leave_the_padding_behind():
    output = np.array([[10, 25, 50, 50, 0.9, 1], [0, 0, 100, 20, 0.8, 0], [0, 0, 0, 0, 0, 0]])
    assert BOXES.answer(output, (200, 400)).tolist() == [[40, 0, 200, 100, 0.9, 1]]


def test_pseudo_values_vary_as_the_score_does_on_other_images():
    findings = random_findings(480)
    parts = [findings[start::12] for start in range(12)]
    values = BOXES.pseudo_values(parts[0])
    assert len(values) == 20
    assert np.mean(values) == pytest.approx(BOXES.scores(parts[0])["map"])
    spread = np.std([BOXES.scores(part)["map"] for part in parts], ddof=1)
    assert 0.5 < np.std(values, ddof=1) / 20**0.5 / spread < 2


def test_a_runs_map_is_what_pycocotools_makes_of_its_predictions(detector, boxes):
    truth = json.loads((boxes / "valid/_annotations.coco.json").read_text())
    results = detector.predict([boxes / "valid" / image["file_name"] for image in truth["images"]], min_score=0)
    found = [
        {
            "image_id": image,
            "category_id": {"red": 0, "blue": 7}[box["label"]],
            "bbox": sized(box["box"]),
            "score": box["score"],
        }
        for image, result in enumerate(results)
        for box in result["boxes"]
    ]
    scores = [detector.metrics[name] for name in ("map", "map50", "map75")]
    assert scores == pytest.approx(pycocotools(truth, found)[0], abs=0.2)


def test_miou_is_what_scikit_learn_makes_of_the_predictions(segmenter, tmp_path):
    def with_void(mask):
        mask[10:20] = 255
        return Image.fromarray(mask)

    root = make_masks(tmp_path, {"val": 4}, seed=5, paint=with_void)
    true = np.stack([Image.open(root / f"val/masks/{number}.png") for number in range(4)])
    found = np.stack([result["mask"] for result in segmenter.predict(root / "val/images")])[true != 255]
    true, scores = true[true != 255], trickbag.evaluate(segmenter, root)
    ious = 100 * jaccard_score(true, found, average=None)
    assert [row["iou"] for row in scores["per_class"].values()] == pytest.approx(ious)
    assert (scores["miou"], scores["pixel_accuracy"]) == pytest.approx((ious.mean(), 100 * accuracy_score(true, found)))


def test_masks_are_scored_at_their_own_size(segmenter, tmp_path):
    root = make_masks(tmp_path, {"val": 2}, paint=lambda mask: Image.fromarray(mask.repeat(3, 0).repeat(3, 1)))
    scores = trickbag.evaluate(segmenter, root)
    assert sum(row["pixels"] for row in scores["per_class"].values()) == 2 * 9 * 48 * 96
    assert scores["miou"] > 70


def test_a_box_within_a_difficult_one_is_a_mistake_and_within_a_crowd_it_is_not():
    found = np.array([[50, 50, 55, 55, 0.9, 0], [0, 0, 10, 10, 0.8, 0], [40, 40, 80, 80, 0.95, 0]])
    for mark, expected in ((0, 50), (-1, 100)):
        finding = BoxResult(found, np.array([[0, 0, 10, 10, 1, 0], [40, 40, 80, 80, mark, 0]], dtype=float))
        assert (BOXES.scores([finding])["map"], BOXES.image_scores(finding)["extra"]) == (
            pytest.approx(expected),
            mark + 1,
        )


def test_crowded_images_are_scored_in_clusters_with_the_same_result(monkeypatch):
    findings = random_findings(40)
    whole = BOXES.scores(findings)
    monkeypatch.setattr("trickbag.tasks.detection.outputs._PAIRS_AT_ONCE", 2)
    assert BOXES.scores(findings) == whole


def test_a_mask_is_the_greatest_of_the_enlarged_logits():
    logits = np.random.default_rng(0).normal(size=(4, 4, 4)).astype(np.float32) * 5
    logits[3] = logits[:3].max(0) - 0.1  # It wins in no cell, but between many.
    interpreter = Masks(Metadata(list("abcd"), Preprocess((16, 16), "squash"), task="segment"))
    expected = torch.nn.functional.interpolate(torch.from_numpy(logits)[None], (50, 70), mode="bilinear")[0].argmax(0)
    assert (interpreter.answer(logits, (50, 70)) == expected.numpy()).mean() > 0.999
