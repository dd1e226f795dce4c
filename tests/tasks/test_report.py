"""What every report opens with, and its pictures of the parts that the model gets wrong."""

import json
import re
import shutil

import numpy as np
import pytest
from lxml import html
from PIL import Image

from benchmarks.browser import chromium
from coach_pipeline.contract.labels import Annotation, Sample
from coach_pipeline.reporting import galleries
from coach_pipeline.reporting.galleries import ShownPart, draw_cards
from coach_pipeline.tasks.options import KINDS
from coach_runtime.storage import file_sha256
from tests.stored import UNKNOWN, unpack
from tests.stored.make_compact import write_spots
from tests.stored.make_line import write_plates
from tests.support.helpers import answer, coach, edit_labels

RECIPES = ["compact", "classifier", "anomaly"]
MISLABELLED = 20  # Of each kind, in test.


def text_of(page, path):
    return [" ".join(one.text_content().split()) for one in page.xpath(path)]


def write_parts(folder, recipe):
    """Write a dataset whose test split has its labels the wrong way round. Return its files."""
    if recipe == "compact":
        write_spots(folder / "valid", faulty=6, good=8)
        write_spots(folder / "test", faulty=MISLABELLED, good=MISLABELLED)
        with edit_labels(folder, "test") as coco:
            for annotation in coco["annotations"]:
                annotation["image_id"] += MISLABELLED
        names = sorted(path.name for path in folder.glob("test/*.jpg"))
        return names[MISLABELLED:], names[:MISLABELLED]
    good = "good" if recipe == "anomaly" else "ok"
    for name, other in ((good, "spot"), ("spot", good)):
        write_plates(folder / "valid" / name, 6)
        write_plates(folder / "drawn" / name, MISLABELLED)
        shutil.copytree(folder / "drawn" / name, folder / "test" / other)
    shutil.rmtree(folder / "drawn")
    return [[f"test/{name}/{n:02}.jpg" for n in range(MISLABELLED)] for name in ("spot", good)]


@pytest.fixture(params=RECIPES)
def refused(request, home, tmp_path):
    """The metrics and the report of a stored model, on such a dataset."""
    unpack(UNKNOWN, home)
    wrong = write_parts(tmp_path / "parts", request.param)
    out = tmp_path / "report.html"
    done = coach("evaluate", request.param, tmp_path / "parts", "--out", out, "--json")
    assert done.exit_code == 3, done.stderr
    return json.loads(done.stdout), out, wrong


def test_every_report_opens_alike_and_shows_every_wrong_part(refused):
    result, out, (escapes, false_rejects) = refused
    page, metrics = html.parse(out), result["metrics"]
    assert text_of(page, "//h2")[0] == "Not yet, because:"
    assert text_of(page, "//*[@id='reasons']/li") == result["reasons"]
    assert text_of(page, "//*[@id='next']")[0].startswith("Next step: ")
    rates = [metrics["test_escape_rate"], metrics["test_false_reject_rate"]]
    assert text_of(page, "//*[@id='rates']//strong") == [f"{rate:.1%}" for rate in rates]
    galleries = text_of(page, "//h2")[1:3]
    for name, filed, rate, title in zip(
        KINDS, (escapes, false_rejects), rates, galleries, strict=True
    ):
        cards = page.xpath(f"//*[@id='{name}']//figure")
        of_test = [card for card in cards if ", in test," in card.text_content()]
        assert len(of_test) == round(rate * MISLABELLED) > 12
        assert {card.findtext(".//b") for card in of_test} <= set(filed)
        assert all(card.xpath(".//img") for card in cards)
        assert title.endswith(f"({len(cards)})")
    shown = " ".join(text_of(page, "//body/*[not(self::script)]"))
    assert not re.search(r'[`{"]|_auroc|\bNone\b', shown)


@pytest.mark.parametrize("refused", ["classifier"], indirect=True)
def test_a_classifiers_figures_come_from_one_set_of_verdicts(refused, tmp_path):
    """At this threshold, the likeliest class is often not the verdict's."""
    answer("models", "threshold", "classifier", 0.9999)
    out = tmp_path / "pinned.html"
    done = coach("evaluate", "classifier", tmp_path / "parts", "--out", out, "--json")
    metrics = json.loads(done.stdout)["metrics"]
    valid, _ = html.parse(out).xpath("//table[@class='matrix']")
    hits = sum(int(cell.text) for cell in valid.xpath(".//td[@class='hit']"))
    recalls = {row["class"]: row["recall"] for row in metrics["per_class"]}
    assert metrics["accuracy"] == hits / 12 < refused[0]["metrics"]["accuracy"]
    assert (recalls["ok"] + recalls["spot"]) / 2 == pytest.approx(metrics["accuracy"])
    assert recalls["ok"] == pytest.approx(1 - metrics["false_reject_rate"])


@pytest.mark.parametrize("refused", ["classifier"], indirect=True)
def test_the_live_models_rates_stand_beside_anothers(refused, home, tmp_path):
    answer("models", "threshold", "classifier", 0.0001)
    out = tmp_path / "earlier.html"
    coach("evaluate", home / "models/classifier/versions/1", tmp_path / "parts", "--out", out)
    own, live = text_of(html.parse(out), "//*[@id='rates']/div[1]/p")
    assert own.startswith(f"This model{refused[0]['metrics']['test_escape_rate']:.1%}")
    assert live.startswith("The live model, version 20.0%")


@pytest.mark.browser
def test_it_prints_with_the_answer_on_its_first_page_and_no_controls(refused):
    with chromium() as browser:
        page = browser.new_page(offline=True, viewport={"width": 680, "height": 1000})  # A4's.
        page.emulate_media(media="print")
        page.goto(refused[1].as_uri())
        assert page.locator("#escapes figure").first.bounding_box()["y"] < 700
        assert not page.locator("button:visible, input:visible, select:visible").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= 680


def test_a_card_shows_a_small_labelled_defect_close_up_and_none_is_left_out(tmp_path, monkeypatch):
    pixels = np.full((1000, 1500), 128, np.uint8)
    pixels[700:706, 1490:1496] = 0
    Image.fromarray(pixels).save(path := tmp_path / "part.png")
    defect = Annotation(0, (1490, 700, 6, 6))
    sample = Sample(1, "part.png", str(path), file_sha256(path), 1500, 1000, (defect,))
    monkeypatch.setattr(galleries, "MAX_PICTURES", 2)
    monkeypatch.setattr(galleries, "jpeg_uri", lambda picture: picture)
    cards = draw_cards([ShownPart(sample, "An escape.")] * 3)
    assert [(card.file, len(card.pictures)) for card in cards] == [
        ("part.png", n) for n in (2, 2, 0)
    ]
    whole, close_up = cards[0].pictures
    assert (255, 214, 10) in {colour for _, colour in whole.getcolors()}
    assert (np.asarray(close_up) < 64).mean() == pytest.approx((6 / 64) ** 2, rel=0.3)
