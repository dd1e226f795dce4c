import csv
import io
import json
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from coach_pipeline import ImageDataset
from coach_pipeline.datasets.formats import table
from coach_pipeline.datasets.formats.run_lengths import decode_runs
from tests.support.checking import check, codes, images_of, messages, verdicts
from tests.support.pictures import save_mask, save_noise

FILES = [f"part_{number:02}.png" for number in range(15)]
FAULTY = FILES[12:]
SPOTS = np.zeros((32, 48), bool)
SPOTS[4:14, 6:20] = SPOTS[20:26, 30:40] = True


def write_table(path, rows, separator=",", encoding="utf-8"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.getvalue().encode(encoding))


def labelled(good, faulty, name=str):
    return [[name(file), *(faulty if file in FAULTY else good)] for file in FILES]


@pytest.fixture
def flat(tmp_path):
    for file in FILES:
        save_noise(tmp_path / "d" / file)
    return tmp_path / "d"


@pytest.mark.parametrize("model", ["auto", "anomaly", "classifier"])
def test_a_table_gives_the_classes_whichever_model_is_named(flat, model):
    write_table(flat / "labels.csv", [["filename", "label"], *labelled(["good"], ["defect"])])
    assert verdicts(flat, "--model", model) == ({"good": 12}, {"defect": 3})


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_reads_the_same_however_it_was_saved(flat, separator, encoding):
    rows = labelled(["1,5", " i.O. ", "a; b"], ["", "Riß", 'say "x",\nthen y'], str.upper)
    rows[3][2] = "I.O."
    rows[5:5] = [[], ["", "", "", ""]]
    head = [["Prüfung vom 3. März"], [], ["Bild", "Maß", "Befund", "Notiz"]]
    write_table(flat / "Prüfung.CSV", head + rows + [[""] * 4], separator, encoding)
    assert verdicts(flat) == ({"i.O.": 12}, {"Riß": 3})


@pytest.mark.parametrize(
    ("heading", "good", "faulty", "classes"),
    [
        (None, ["ok"], ["dent"], ("ok", "dent")),
        (["画像", "判定"], ["良品"], ["不良品"], ("良品", "不良品")),
        (["file", "is_defective"], ["0"], ["1"], ("good", "defective")),
        (["file", "OK"], ["WAHR"], ["FALSCH"], ("OK", "not OK")),
        (["file", "NG"], [""], ["x"], ("good", "NG")),
        (["file", "defect"], ["none"], ["dent"], ("good", "dent")),
        (["file", " dent", " pit"], [" 0", " 0"], [" 1", " 1"], ("good", "dent+pit")),
        (["file", "dent", "ok"], ["0", "1"], ["1", "0"], ("ok", "dent")),
        (["file", "predicted", "truth"], ["ng", "ok"], ["ok", "ng"], ("ok", "ng")),
        (["file", "light", "defective"], ["normal", "0"], ["normal", "1"], ("good", "defective")),
        (["file", *"abcde"], [*"00000"], [*"01000"], ("good", "b")),
        (["file", "result", "type"], ["OK", ""], ["NG", "dent"], ("OK", "NG")),
    ],
)
def test_the_column_of_classes_is_found(flat, heading, good, faulty, classes):
    write_table(flat / "_classes.csv", [heading or [], *labelled(good, faulty)])
    assert verdicts(flat) == ({classes[0]: 12}, {classes[1]: 3})


@pytest.mark.parametrize(
    "name", [lambda f: f[:-4], lambda f: f"D:\\line 2\\{f}", lambda f: f"./{f[:-4]}.jpg"]
)
def test_an_image_is_found_by_its_stem_or_another_machines_path(flat, name):
    rows = [[number, *row] for number, row in enumerate(labelled(["ok"], ["ng"], name))]
    write_table(flat / "a.csv", [["", "image", "label"], *rows])
    assert verdicts(flat) == ({"ok": 12}, {"ng": 3})


def test_numbers_keep_their_images_when_a_spreadsheet_drops_their_zeros(tmp_path):
    for number in range(15):
        save_noise(tmp_path / f"d/images/{number:04}.png")
    rows = [[number, "ok" if number < 12 else "ng"] for number in range(15)]
    write_table(tmp_path / "d/a.csv", [["id", "label"], *rows])
    assert verdicts(tmp_path / "d") == ({"ok": 12}, {"ng": 3})


def test_a_code_page_matters_only_in_a_name(flat):
    head = ["Datei", "Qualität", "Prüfer"]
    write_table(flat / "a.csv", [head, *labelled(["gut", "ö"], ["Riss", "ä"])], ";", "cp1252")
    assert verdicts(flat) == ({"gut": 12}, {"Riss": 3})
    write_table(flat / "a.csv", [head, *labelled(["gut", ""], ["Riß", ""])], ";", "cp1252")
    assert "a.csv: This table cannot be read: its names are not Unicode" in messages(check(flat))


@pytest.mark.parametrize("model", ["auto", "anomaly"])
@pytest.mark.parametrize(("name", "heading"), [("a.csv", ["file", "label"]), ("list.txt", [])])
def test_zeros_and_ones_need_a_setting(flat, model, name, heading):
    write_table(flat / name, [heading, *labelled(["0"], ["1"])], "," if heading else " ")
    assert f"{name}: Its classes are 0 and 1" in messages(check(flat, "--model", model))
    assert verdicts(flat, "--set=good_classes=0", "--model", model) == ({"0": 12}, {"1": 3})


def test_an_image_without_a_label_is_never_good(flat):
    rows = labelled(["ok"], ["ng"])
    rows[0][1] = ""
    write_table(flat / "a.csv", [["file", "label"], ["gone.png", "ok"], *rows[:-1]])
    assert verdicts(flat, "--model=anomaly") == ({"ok": 11}, {"ng": 2})
    assert {"unlisted-images", "missing-image"} <= codes(check(flat))
    write_table(flat / "a.csv", [["file", "defect"], *([file, "dent"] for file in FAULTY)])
    assert "no-good-class" in codes(check(flat, "--model=anomaly"))


def test_contradictions_stop_the_check(flat):
    rows = labelled(["ok", "ok"], ["ng", "ok"])
    write_table(flat / "a.csv", [["file", "result", "status"], *rows])
    assert "'result' and 'status' disagree" in messages(check(flat))
    write_table(flat / "a.csv", [["file", "label", "status"], *rows, [FAULTY[0], "ok"]])
    assert f"It says that {FAULTY[0]} is ok, which is ng in a.csv" in messages(check(flat))
    write_table(flat / "a.csv", [["file", "label"], *labelled(["ok"], ["ng"])])
    (flat / "good").mkdir()
    for file in FILES:
        (flat / file).rename(flat / "good" / file)
    assert "is ng, which is good by its folder" in messages(check(flat))


def test_splits_come_from_a_column_or_from_the_files_name(flat):
    rows = labelled(["ok"], ["ng"])
    splits = ["Train"] * 8 + ["VAL"] * 2 + ["test"] * 5
    write_table(flat / "a.csv", [[*row, split] for row, split in zip(rows, splits, strict=True)])
    assert images_of(check(flat)) == {"train": 8, "valid": 2, "test": 5}
    (flat / "a.csv").unlink()
    write_table(flat / "train.csv", rows[:10])
    write_table(flat / "test.csv", rows[10:])
    assert images_of(check(flat))["test"] == 5
    (flat / "train.csv").unlink()
    write_table(flat / "test.csv", rows)
    assert list(images_of(check(flat))) == ["train", "valid"]


def test_visa_follows_its_table_and_passes_over_other_objects(tmp_path):
    root = tmp_path / "d"
    rows = [["object", "split", "label", "image", "mask"]]
    for thing in ("pcb", "candle"):
        for number in range(14):
            kind = "Normal" if number < 12 else "Anomaly"
            image = f"{thing}/Data/Images/{kind}/{number:03}.JPG"
            mask = f"{thing}/Data/Masks/{kind}/{number:03}.png" if number >= 12 else ""
            is_test = number >= (10 if thing == "candle" else 5)
            rows.append([thing, "test" if is_test else "train", kind.lower(), image, mask])
            if thing == "candle":
                save_noise(root / image)
                if mask:
                    save_mask(root / mask, SPOTS)
    write_table(root / "split_csv/1cls.csv", rows)
    write_table(root / "split_csv/2cls.csv", [rows[0], ["candle", "train", *rows[-1][2:]]])
    result = check(root)
    assert (result["task"], images_of(result)["test"], result["masks"]) == ("anomaly", 4, 2)
    assert "2cls.csv: It puts images such as" in messages(result, "warning")
    assert verdicts(root) == ({"Normal": 12}, {"Anomaly": 2})


def runs_of(mask, order="F"):
    pairs, first = [], 1
    for is_marked, run in groupby(mask.ravel(order)):
        length = len(list(run))
        pairs += [first, length] if is_marked else []
        first += length
    return " ".join(map(str, pairs))


@pytest.mark.parametrize(
    ("heading", "row", "classes"),
    [
        (["ImageId", "ClassId", "EncodedPixels"], ["{}", 3, runs_of(SPOTS)], ["class_3"]),
        (["ImageId_ClassId", "EncodedPixels"], ["{}_3", runs_of(SPOTS)], ["class_3"]),
        (["id", "rle_mask"], ["{}", runs_of(SPOTS)], ["defect"]),
        (["id", "class", "segmentation"], ["{}", "pit", runs_of(SPOTS, "C")], ["pit"]),
    ],
)
def test_run_length_masks_are_objects_and_parts_without_a_row_are_good(
    tmp_path, heading, row, classes
):
    root = tmp_path / "d"
    for file in FILES:
        save_noise(root / "train_images" / file)
    save_noise(root / "test_images/unknown.png")
    rows = [[row[0].format(file), *row[1:]] for file in FILES[6:]]
    empty = [row[0].format(FILES[0]), *row[1:-1], ""]
    write_table(root / "train.csv", [heading, *rows, empty], ";")
    write_table(root / "sample_submission.csv", [heading, ["unknown.png", *row[1:]]])
    labels = ImageDataset.validate(root).labels
    samples = [sample for split in labels.splits.values() for sample in split.samples]
    boxes = sorted([a.box_xywh for a in sample.annotations] for sample in samples)
    assert (labels.classes, boxes) == (classes, [[]] * 6 + [[(6, 4, 14, 10), (30, 20, 10, 6)]] * 9)
    assert verdicts(root, "--model=anomaly") == ({"good": 6}, {"defect": 9})


@pytest.mark.parametrize(("runs", "cause"), [("1 2 3", "is not pairs"), ("1500 99", "runs past")])
def test_a_bad_run_length_mask_is_named(flat, runs, cause):
    write_table(flat / "a.csv", [["ImageId", "EncodedPixels"], [FILES[0], runs]])
    assert f"a.csv: The run-length mask of {FILES[0]} {cause}" in messages(check(flat))


@given(arrays(bool, st.tuples(st.integers(1, 9), st.integers(1, 9))), st.sampled_from("FC"))
def test_run_lengths_give_back_their_mask(mask, order):
    mask[0, 0] = True
    assert np.array_equal(decode_runs(runs_of(mask, order), mask.shape[::-1], order == "C"), mask)


CELLS = st.text('ab,;"\t|\né 0', max_size=6).map(str.strip)


@settings(max_examples=40)
@given(st.lists(st.lists(CELLS, min_size=3, max_size=3), min_size=1), st.sampled_from(",;\t|"))
def test_cells_stay_the_text_that_was_written(rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["NA", "007", "1e3"], *rows])
    found = [row[:3] for row in table.parse(text.getvalue(), separator)]
    assert found == [["NA", "007", "1e3"], *filter(any, rows)]


def write_labelme(image, flags, shapes=()):
    content = {"version": "5.4.1", "flags": flags, "shapes": list(shapes), "imagePath": image.name}
    image.with_suffix(".json").write_text(json.dumps(content, indent=2))


@pytest.mark.parametrize("model", ["auto", "anomaly"])
def test_labelme_flags_are_classes(flat, model):
    for file in FILES:
        is_ok = file not in FAULTY
        write_labelme(flat / file, {"__ignore__": file == FILES[0], "ok": is_ok, "dent": not is_ok})
    assert verdicts(flat, "--model", model) == ({"ok": 11}, {"dent": 3})


def test_a_flagged_image_without_shapes_is_not_taught_as_good(flat):
    box = {"label": "dent", "shape_type": "rectangle", "points": [[2, 2], [20, 20]]}
    for file in FILES:
        write_labelme(flat / file, {"dent": True}, [] if file in FAULTY else [box])
    result = check(flat)
    assert (result["good_parts"], sum(images_of(result).values())) == (0, 12)
    assert "3 image(s) such as part_12.png are flagged" in messages(result, "warning")


def test_cvat_tags_are_classes(flat):
    rows = labelled(["ok"], ["dent"])
    images = "".join(f'<image name="{file}"><tag label="{tag}"/></image>' for file, tag in rows)
    (flat / "annotations.xml").write_text(f"<annotations>{images}</annotations>")
    assert verdicts(flat) == ({"ok": 12}, {"dent": 3})
