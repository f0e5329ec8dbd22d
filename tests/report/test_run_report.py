import csv
import json
import math
import re

import numpy as np
import pytest
import torch
from report.report_kit import ROOT, logits_for, write_noisy_report, write_report
from sklearn.metrics import confusion_matrix, f1_score, precision_recall_fscore_support

from trickbag.report.spreadsheet import write_csv
from trickbag.tricks import smooth_labels


def figures(folder):
    return json.loads((folder / "report.json").read_text(), parse_constant=pytest.fail)


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def text(page, section):
    html = page.read_text(encoding="utf-8").partition(f'<section id="{section}">')[2].partition("</section>")[0]
    return " ".join(re.sub(r"<[^>]*>", " ", html).split())


def test_class_scores_are_those_worked_out_by_hand(tmp_path):
    labels, predicted = [0, 0, 0, 0, 1, 1, 2], [0, 0, 0, 1, 1, 0, 0]
    page = write_report(tmp_path, ["a", "b", "never predicted", "absent"], labels, logits_for(predicted, 4))
    stored = figures(tmp_path)
    assert [(row["images"], row["precision"], row["recall"], row["f1"]) for row in stored["per_class"]] == [
        (4, 60, 75, pytest.approx(200 / 3)),
        (2, 50, 50, 50),
        (1, None, 0, 0),
        (0, None, None, None),
    ]
    assert stored["confusion"] == [[0, 0, 3], [0, 1, 1], [1, 0, 1], [1, 1, 1], [2, 0, 1]]
    assert "b 2 50.0 50.0 50.0 a &nbsp; 1 a 4 60.0 75.0 66.7 b &nbsp; 1 absent" in text(page, "classes")


def test_the_figures_agree_with_scikit_learn_on_the_csv(tmp_path):
    classes = [f"class {number:02}" for number in range(30)]
    write_noisy_report(tmp_path, classes, 500)
    rows, stored = table(tmp_path / "predictions.csv"), figures(tmp_path)
    answers = [row["label"] for row in rows], [row["predicted"] for row in rows]
    for name, expected in zip(("precision", "recall", "f1"), precision_recall_fscore_support(*answers), strict=False):
        assert [row[name] for row in stored["per_class"]] == pytest.approx(100 * expected)
    assert stored["macro_f1"] == pytest.approx(100 * f1_score(*answers, average="macro"))
    matrix = confusion_matrix(*answers)
    assert stored["confusion"] == [[*cell, matrix[*cell]] for cell in np.argwhere(matrix).tolist()]


def test_mistakes_come_most_confident_first_with_their_probabilities(tmp_path):
    margins = np.log([3, 99, 9, 4])
    write_report(tmp_path, ["a", "b"], [0, 0, 1, 1], logits_for([1, 0, 0, 0], 2, margins))
    mistakes = figures(tmp_path)["mistakes"]
    assert [(row["path"], row["probability"], row["label_probability"]) for row in mistakes] == [
        ("1/2.png", 0.9, 0.1),
        ("1/3.png", 0.8, 0.2),
        ("0/0.png", 0.75, 0.25),
    ]
    assert [row["correct"] for row in table(tmp_path / "predictions.csv")] == ["0", "1", "0", "0"]


def test_a_run_without_mistakes_says_so(tmp_path):
    page = write_report(tmp_path, [str(number) for number in range(25)], [0, 1], logits_for([0, 1], 25))
    assert "No mistakes in 2 validation images" in text(page, "mistakes")


def test_pictures_stay_when_the_time_for_maps_is_up(tmp_path, monkeypatch):
    monkeypatch.setattr("trickbag.tasks.classification.report.SECONDS_FOR_MAPS", -1)
    html = write_report(tmp_path, ["a", "b"], [0, 0, 1], logits_for([1, 1, 0], 2)).read_text(encoding="utf-8")
    assert [html.count(part) for part in ("A picture labelled", "Its class-activation map", "No map, to")] == [3, 1, 2]


def test_mixed_labels_are_shown_without_their_smoothing(tmp_path):
    first, second = smooth_labels(torch.tensor([0, 1]), 2, 0.2)
    targets = torch.stack([first, 0.3 * first + 0.7 * second])
    options = {"targets": targets, "label_smoothing": 0.2, "mixup": 1.0}
    shown = text(write_report(tmp_path, ["cat", "dog"], [0, 1], logits_for([0, 1], 2), **options), "batch")
    assert shown.endswith("cat dog 70% cat 30%")

    assert "--no-crop" not in shown


def test_long_histories_are_thinned_and_gaps_left_out(tmp_path):
    history = [
        {"epoch": epoch, "lr": 0.1, "loss": math.nan if epoch == 7 else 1 / epoch, "val_top1": None}
        for epoch in range(1, 5001)
    ]
    history[-1]["val_top1"] = 100.0
    write_report(tmp_path, ["a", "b"], [0, 1], logits_for([0, 1], 2), history=history)
    curves = figures(tmp_path)["curves"]
    assert 100 < len(curves["loss"]) <= 200
    assert (curves["loss"][-1], curves["val_top1"]) == ([5000, 1 / 5000], [[5000, 100]])


def test_the_finer_loss_curve_is_preferred(tmp_path):
    write_report(tmp_path, ["a", "b"], [0, 1], logits_for([0, 1], 2), curve=[[0.5, 2.0, 0.1], [1.0, 1.0, 0.0]])
    curves = figures(tmp_path)["curves"]
    assert (curves["loss"], curves["lr"]) == ([[0.5, 2], [1, 1]], [[0.5, 0.1], [1, 0]])


def test_no_file_names_a_local_folder(tmp_path):
    paths = {"model": f"{ROOT}/first run", "teacher": r"C:\Users\someone\big", "weights": f"{ROOT}/w.safetensors"}
    page = write_report(tmp_path, ["a", "b"], [0, 1], logits_for([1, 1], 2), **paths)
    assert "--model first run --weights w.safetensors" in text(page, "recipe")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["predictions.csv", "report.html", "report.json"]
    for path in tmp_path.iterdir():
        assert b"someone" not in path.read_bytes()
        assert bytes(tmp_path.parent) not in path.read_bytes()


def test_20000_classes_make_a_page_of_a_few_megabytes(tmp_path):
    page = write_noisy_report(tmp_path, [f"class {number}" for number in range(20_000)], 200)
    assert page.stat().st_size < 4e6
    assert len(figures(tmp_path)["confusion"]) <= 200


def test_text_never_starts_a_formula_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\N{FULLWIDTH EQUALS SIGN}1"]
    plain = ["猫", 'a, "b"\nc', "1-1"]
    write_csv(tmp_path / "t.csv", ({"=name": name, "delta": -0.5, "paper": None} for name in formulas + plain))
    rows = table(tmp_path / "t.csv")
    assert [row["'=name"] for row in rows] == [f"'{formula}" for formula in formulas] + plain
    assert {(row["delta"], row["paper"]) for row in rows} == {("-0.5", "")}
    assert (tmp_path / "t.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_a_name_that_is_not_unicode_is_spelled_out(tmp_path):
    page = write_report(tmp_path, ["caf\udce9", "b"], [0, 1], logits_for([1, 1], 2))
    assert r"caf\udce9" in text(page, "classes")
    assert table(tmp_path / "predictions.csv")[0]["label"] == r"caf\udce9"
