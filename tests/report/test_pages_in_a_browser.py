import csv
import json
import os
import shutil

import pytest
from report.report_kit import AWKWARD, ROOT, effect, study, write_noisy_report
from selenium import webdriver

from trickbag.report.study import write_study_page

FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    for flag in FLAGS.split():
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    effects = [effect(name, number - 4, 1.5, paper=0.5, to_settle=name) for number, name in enumerate(AWKWARD)]
    skipped = [{"name": name, "reason": name} for name in AWKWARD]
    write_study_page(
        folder / "study.html",
        study(effects, data=AWKWARD[1], skipped=skipped, base={"options": AWKWARD}),
        "Top-1 accuracy",
    )
    return {
        "run": write_noisy_report(folder / "<b>run", AWKWARD, 100),
        "many classes": write_noisy_report(folder / "many", AWKWARD + [f"kind {n}." for n in range(991)], 3000),
        "study": folder / "study.html",
    }


def visit(browser, page, width=1200):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get_log("performance")
    browser.get(page.as_uri())


def each(browser, selector, expression="e.textContent"):
    return browser.execute_script(
        f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})", selector
    )


def click(browser, selector):
    browser.find_element("css selector", selector).click()


@pytest.mark.parametrize("width", [375, 1200])
@pytest.mark.parametrize("name", ["run", "many classes", "study"])
def test_a_page_fits_and_loads_nothing(browser, pages, name, width):
    visit(browser, pages[name], width)
    each(browser, "details", "e.open = true")
    assert each(browser, "html", "e.scrollWidth - e.clientWidth") == [0]
    assert all(each(browser, "img", "e.naturalWidth > 0"))
    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]
    assert [url for url in requests if not url.startswith("data:")] == [browser.current_url]


def test_class_names_stay_text(browser, pages):
    visit(browser, pages["run"])
    assert each(browser, "h1") == ["<b>run"]
    assert each(browser, ".matrix [scope=row]") == each(browser, ".matrix [scope=col]", "e.title") == AWKWARD
    assert sorted(each(browser, ".classes td:first-child")) == sorted(AWKWARD)
    assert each(browser, "#batch bdi")[:8] == AWKWARD[:8]
    assert len(each(browser, "script")) == 1
    assert each(browser, "[onerror]") == []
    with pages["run"].with_name("predictions.csv").open(encoding="utf-8-sig") as file:
        assert [row["label"] for row in csv.DictReader(file)][:4] == ["<script>", "</script>", "'=1+1", "$x$"]


def test_the_matrix_has_labels_as_rows(browser, pages):
    visit(browser, pages["run"])
    rows = each(browser, ".matrix tbody tr", "[...e.querySelectorAll('td')].map(cell => Number(cell.textContent))")
    cells = [[label, guess, count] for label, row in enumerate(rows) for guess, count in enumerate(row) if count]
    assert cells == json.loads(pages["run"].with_name("report.json").read_text())["confusion"]


def test_a_thousand_classes_can_be_paged_sorted_and_searched(browser, pages):
    visit(browser, pages["many classes"])
    assert len(each(browser, ".classes tbody tr")) == 20
    click(browser, "#more button")
    assert len(each(browser, ".classes tbody tr:not([hidden])")) == 80

    click(browser, ".classes th:nth-child(5) button")
    scores = [float(score) for score in each(browser, ".classes td:nth-child(5)")]
    assert scores == sorted(scores, reverse=True)
    assert scores[0] == 100

    browser.find_element("id", "filter").send_keys("KIND 500.")
    cells = json.loads(pages["many classes"].with_name("report.json").read_text())["confusion"]
    number = len(AWKWARD) + 500
    first, *others = each(browser, ".classes tbody tr", "Number(e.dataset.n)")
    assert (first, set(others)) == (number, {label for label, guess, _ in cells if guess == number != label})

    # A square is 3 pixels and 5 classes wide, and the centre lies at class 500, "kind 491."
    webdriver.ActionChains(browser).move_to_element_with_offset(browser.find_element("id", "overview"), 5, -1).perform()
    assert each(browser, "#pointed-at") == ["Label: kind 486. … kind 490.\nPredicted: kind 496. … kind 500."]
    assert browser.get_log("browser") == []


def test_effects_are_sorted_and_their_names_stay_text(browser, pages):
    visit(browser, pages["study"])
    assert each(browser, ".forest .name b") == AWKWARD[::-1]
    assert each(browser, "summary .verdict") == 3 * ["helps"] + 3 * ["inconclusive"] + 3 * ["hurts"]
    assert each(browser, "h1") == ["</script>"]
    assert each(browser, "script, img") == []


@pytest.mark.parametrize("outlier", [0.5, -60])
def test_small_effects_are_readable_on_a_phone_whatever_lies_beside_them(browser, tmp_path, outlier):
    effects = [effect("helps", 0.5, 0.3), effect("unclear", 0.1, 0.3), effect("outlier", outlier, 0.3)]
    write_study_page(tmp_path / "study.html", study(effects, ladder="tweaks"), "Top-1 accuracy")
    visit(browser, tmp_path / "study.html", 375)
    assert each(browser, ".forest .name b") == ["helps", "unclear", "outlier"]
    zero = each(browser, ".zero", "e.x1.baseVal.value")[0]
    helps, unclear, _ = each(browser, ".interval", "[e.x1.baseVal.value, e.x2.baseVal.value]")
    assert unclear[0] + 8 < zero < min(unclear[1], helps[0]) - 8


def test_the_widest_interval_keeps_to_one_line_and_a_zero_has_no_sign(browser, tmp_path):
    effects = [effect("narrow", 1, 0.5), effect("wide", -50, 50, high=100, seconds=-0.01)]
    write_study_page(tmp_path / "study.html", study(effects), "Top-1 accuracy")
    visit(browser, tmp_path / "study.html")
    assert len(set(each(browser, "summary .change", "e.offsetHeight"))) == 1
    assert each(browser, "summary .time") == ["+1.2 s", "0.0 s"]


def test_a_study_page_names_no_local_folder(tmp_path):
    taught = effect(f"teacher={ROOT}/big", 0, 0, **{"with": f"--mixup 0 --teacher {ROOT}/big --temperature 4"})
    remarks = {"notes": [f"teacher={ROOT}/big: It is."], "skipped": [{"name": "x", "reason": f"From {ROOT}/a."}]}
    write_study_page(tmp_path / "study.html", study([taught], data=f"{ROOT}/photos", **remarks), "Top-1 accuracy")
    html = (tmp_path / "study.html").read_text(encoding="utf-8")
    assert "--mixup 0 --teacher big --temperature 4" in html
    assert "someone" not in html
