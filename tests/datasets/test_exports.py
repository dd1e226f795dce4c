"""What labelling tools and scripts really write: each is read right, or is named."""

import base64
import io
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from coach_pipeline import ImageDataset
from coach_pipeline.datasets.formats.yolo import Ambiguous, Columns, find_columns
from coach_pipeline.tasks.labelled_dataset import check
from coach_runtime.images.masks import decode_mask
from tests.stored import RELEASE, unpack
from tests.support.helpers import coach
from tests.support.pictures import save_noise

SIZE, STEMS = (200, 100), ["train/a", "train/b", "train/c", "valid/d", "valid/e"]
PIT, YOLO_PIT = ("pit", (20, 30, 60, 20)), "0 0.25 0.4 0.3 0.2"
POLYGON = "0 0.1 0.3 0.4 0.3 0.4 0.5 0.1 0.5"
CENTRED = "<cx>50</cx><cy>40</cy><w>60</w><h>20</h>"
ROTATION = "<attribute><name>rotation</name><value>270</value></attribute>"
TURNED = ("pit", (40, 10, 20, 60))  # By a right angle.


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def beside(root, suffix, content, stems=STEMS):
    for stem in stems:
        save_noise(root / f"{stem}.jpg", SIZE)
        put(root / f"{stem}{suffix}", content)


def yolo(root, line=YOLO_PIT, stems=STEMS):
    beside(root, ".txt", line, stems)
    put(root / "data.yaml", "names: [pit]")


def voc(corners=(20, 30, 80, 50), more=""):
    edges = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=False)
    box = "".join(f"<{edge}>{value}</{edge}>" for edge, value in edges)
    return f"<annotation><object><name>pit</name><bndbox>{box}</bndbox>{more}</object></annotation>"


def coco(root, split, edit=lambda data: None, **fields):
    stems = [stem for stem in STEMS if stem.startswith(split)]
    data = {
        "categories": [{"id": 1, "name": "pit"}],
        "images": [
            {"id": n, "file_name": save_noise(root / f"{stem}.jpg", SIZE).name}
            for n, stem in enumerate(stems)
        ],
        "annotations": [
            {"image_id": n, "category_id": 1, "bbox": PIT[1]} | fields for n in range(len(stems))
        ],
    }
    edit(data)
    put(root / split / "_annotations.coco.json", data)


def labelme(*shapes):
    return {"shapes": [{"label": "pit"} | s for s in shapes], "imageWidth": 200, "imageHeight": 100}


def cvat(root, shapes):
    images = "".join(
        f'<image name="{save_noise(root / "images" / f"{stem.title()}.jpg", SIZE).name}" '
        f'subset="{stem[:5].title()}" width="200" height="100">{shapes}</image>'
        for stem in STEMS
    )
    put(root / "annotations.xml", f"<annotations><version>1.1</version>{images}</annotations>")


def samples(root):
    labels = ImageDataset.validate(root).labels
    return labels, [(name, s) for name, split in labels.splits.items() for s in split.samples]


def objects(root):
    labels, found = samples(root)
    return sorted(
        (name, [(labels.classes[a.label], tuple(np.round(a.box_xywh, 1))) for a in s.annotations])
        for name, s in found
    )


def everywhere(*own):
    return [(stem[:5], [*own]) for stem in STEMS]


def problem(root, code):
    (found, *_) = (p for p in check(root)["problems"] if p["code"] == code)
    return found["severity"], str(Path(found["file"]).relative_to(root)), found["message"]


@pytest.mark.parametrize(
    "line",
    [
        f"{YOLO_PIT} 0.9",
        f"{YOLO_PIT} 17",
        f"{YOLO_PIT} 0.9 1",
        f"{YOLO_PIT} 0.9 42",
        f"{YOLO_PIT} 0.2 0.4 2",
        f"{YOLO_PIT} 0.2 0.4 1 0 0 0",
        f"{YOLO_PIT} 0.2 0.4 2 0 0 0 0.9 0.9 1",
        f"{POLYGON} 0.8",
        f"{POLYGON} 0.8 3",
        f"{POLYGON} 3",
        "0 0.1 0.3 0.4 0.3 0.25 0.5",
    ],
)
def test_yolo_lines_that_the_files_settle(root, line):
    yolo(root, line)
    assert objects(root) == everywhere(PIT)


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("0 50 40 60 20", "boxes-look-like-pixels", "pixels"),
        ("0 20 30 80 30 80 50", "boxes-look-like-pixels", "pixels"),
        ("0 0.1 0.3 0.4 0.5", "boxes-look-like-corners", "two corners"),
        (f"{YOLO_PIT} -0.52", "ambiguous-lines", "angle"),
        ("0 0.6 0.6 0.3 0.2 0.5 0.6 0.7 0.62", "ambiguous-lines", "kpt_shape"),
        (f"{YOLO_PIT} 0.2 0.4 0.93 0.3 0.4 0.71", "ambiguous-lines", "kpt_shape"),
        ("20 30 80 30 80 50 20 50 pit 0", "bad-line", "DOTA"),
    ],
)
def test_yolo_lines_that_they_do_not(root, line, code, words):
    yolo(root, line)
    severity, file, message = problem(root, code)
    assert (severity, file, words in message) == ("error", "train/a.txt", True)


@given(st.integers(0, 10**6), st.integers(3, 12), st.booleans(), st.booleans())
def test_true_polygons_are_never_taken_for_anything_else(seed, points, confidence, track):
    rng = np.random.default_rng(seed)
    lines = [
        (rng.uniform(0.2, 0.8, 2) + rng.uniform(-0.2, 0.2, (points, 2))).ravel().tolist()
        for _ in range(8)
    ]
    written = [[*line, *[0.7] * confidence, *[n + 1.0] * track] for n, line in enumerate(lines)]
    columns = find_columns([written], has_keypoints=False)
    assert columns == Columns(track=track, confidence=confidence)
    assert [columns.shape(line)[1] for line in written] == lines


@given(
    st.lists(st.lists(st.lists(st.floats(-3, 3) | st.sampled_from([0.0, 1.0, 2.0]), max_size=11)))
)
def test_any_numbers_are_settled_or_refused(files):
    try:
        columns = find_columns(files, has_keypoints=False)
        shapes = [columns.shape(line) for file in files for line in file]
    except (Ambiguous, ValueError):
        return
    assert all((box is None) != (polygon is None) for box, polygon in shapes)


def test_each_folder_follows_its_own_list_of_classes(root):
    beside(root, ".txt", YOLO_PIT, STEMS[:3])
    beside(root, ".txt", "2" + YOLO_PIT[1:], STEMS[3:])
    put(root / "train/classes.txt", "pit\ndent")
    put(root / "valid/classes.txt", "burr\ndent\npit")
    assert (objects(root), check(root)["classes"]) == (everywhere(PIT), ["pit", "dent", "burr"])
    put(root / "data.yaml", "names: [pit, dent, burr]")
    assert problem(root, "conflicting-classes")[:2] == ("error", "valid/classes.txt")


def test_exports_side_by_side_are_matched_by_name(root):
    yolo(root / "may")
    yolo(root / "june", "1" + YOLO_PIT[1:])
    put(root / "june/data.yaml", "names: [dent, pit]")
    assert objects(root) == sorted(2 * everywhere(PIT))


def test_darknets_data_file_is_followed(root):
    beside(root, ".txt", YOLO_PIT, [f"obj/{stem[-1]}" for stem in STEMS])
    put(root / "cfg/line.data", "names = C:\\x\\line.list\ntrain=x/one.txt\nvalid=x/two.txt")
    for name, text in (
        ("line.list", "pit"),
        ("one.txt", "a.jpg\nb.jpg\nc.jpg"),
        ("two.txt", "d.jpg\ne.jpg"),
    ):
        put(root / "cfg" / name, text)
    assert objects(root) == everywhere(PIT)


def test_labels_that_were_not_searched_for_stop_the_check(root):
    yolo(root)
    for stem in "xy":
        save_noise(root / f"train/{stem}.jpg", SIZE)
        put(root / f"returned/{stem}.txt", YOLO_PIT)
    assert problem(root, "unused-annotations")[:2] == ("error", "returned")
    for path in root.glob("returned/*"):
        path.write_text("exposure: 1200 us")
    assert check(root)["ok"]


def test_every_picture_is_used_or_named(root, home):
    yolo(root)
    for stem, suffix in zip(STEMS, (".jfif", ".JPE", ".mpo"), strict=False):
        (root / f"{stem}.jpg").rename(root / f"{stem}{suffix}")
    pages = [Image.effect_noise(SIZE, sigma) for sigma in (30, 60)]
    pages[0].save(root / "train/stack.tif", save_all=True, append_images=pages[1:])
    save_noise(root / "train/x.png").rename(root / "train/frame.0001")
    save_noise(root / "extra/new.png")
    put(root / "train/phone.HEIC", "only its name matters")
    named = {(p["code"], Path(p["file"]).name) for p in check(root)["problems"]}
    assert named >= {
        ("further-pages", "stack.tif"),
        ("unread-images", "frame.0001"),
        ("unread-images", "phone.HEIC"),
        ("unlisted-images", "extra"),
    }
    assert objects(root) == [("train", []), *everywhere(PIT)]

    put(root / "train/belt.mp4", "")
    done = coach("predict", unpack(RELEASE, home).registry("parts").current, root / "train")
    read = [image["file_name"] for image in json.loads(done.stdout)["images"]]
    assert read == ["a.jfif", "b.JPE", "c.mpo", "frame.0001"]
    for words in ("phone.HEIC: HEIC is not read", "belt.mp4"):
        assert words in done.stderr
    assert re.search(r"stack\.tif.*several pages", done.stderr)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (voc((80, 50, 20, 30)), PIT),
        (
            voc(more=f"<attributes>{ROTATION}</attributes>"),
            TURNED,
        ),
        (
            voc(more=f"<robndbox>{CENTRED}<angle>{math.pi / 2}</angle></robndbox>"),
            TURNED,
        ),
    ],
)
def test_vocs_boxes(root, text, expected):
    beside(root, ".xml", text)
    assert objects(root) == everywhere(expected)


def test_voc_keeps_the_users_splits(root):
    for stem in STEMS:
        prefix = "val_" * stem.startswith("valid")
        save_noise(root / f"folders/{prefix}imgs/{stem[-1]}.jpg", SIZE)
        put(root / f"folders/{prefix}xmls/{stem[-1]}.xml", voc())
    assert objects(root / "folders") == everywhere(PIT)
    for year, train, valid in (("2019", "1\n2", "3"), ("2020", "3", "1")):
        for stem in f"{train} {valid}".split():
            save_noise(root / f"years/{year}/JPEGImages/{stem}.jpg", SIZE)
            put(root / f"years/{year}/Annotations/{stem}.xml", voc())
        put(root / f"years/{year}/ImageSets/Main/train.txt", train)
        put(root / f"years/{year}/ImageSets/Main/val.txt", valid)
    held_out = [s.path for name, s in samples(root / "years")[1] if name == "valid"]
    assert [path[-21:] for path in held_out] == ["2019/JPEGImages/3.jpg", "2020/JPEGImages/1.jpg"]


def test_a_file_in_another_encoding_is_named_and_not_guessed(root):
    beside(root, ".xml", voc())
    (root / "train/b.xml").write_bytes(voc().replace("pit", "Grübchen").encode("cp1252"))
    severity, file, message = problem(root, "unreadable-annotations")
    assert (severity, file, "Save it as UTF-8" in message) == ("error", "train/b.xml", True)


@pytest.mark.parametrize(
    ("name", "declared", "encoding"),
    [
        ("Grübchen", "windows-1252", "cp1252"),
        ("Grübchen", "windows-1252", "utf-8-sig"),
        ("Grübchen", "utf-8", "utf-16"),
        ("Grübchen", "utf-16", "utf-8"),
        ("划痕", "GB2312", "gbk"),
        ("傷", "Shift_JIS", "cp932"),
    ],
)
def test_xml_is_read_in_its_own_encoding(root, name, declared, encoding):
    beside(root, ".xml", "")
    text = f'<?xml version="1.0" encoding="{declared}"?>\r\n{voc(more="<!-- x -->")}'
    for path in root.rglob("*.xml"):
        path.write_bytes(text.replace("pit", name).encode(encoding))
    assert objects(root) == everywhere((name, PIT[1]))


def test_a_list_of_classes_is_read_in_any_utf_and_no_code_page_is_guessed(root):
    beside(root, ".txt", YOLO_PIT)
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le"):
        (root / "classes.txt").write_bytes("Grübchen\r\nRiß\r\n".encode(encoding))
        assert check(root)["classes"] == ["Grübchen", "Riß"]
    (root / "classes.txt").write_bytes("Grübchen".encode("cp1252"))
    assert "Save it as UTF-8" in problem(root, "unreadable-annotations")[2]
    put(root / "data.yaml", "names: [Grübchen, Riß]")
    (root / "classes.txt").write_bytes("Riß\nGrübchen".encode("utf-16"))
    assert problem(root, "conflicting-classes")[0] == "error"


def test_cocos_turned_boxes_placeholders_and_repeated_images(root):
    def edit(data):
        data["categories"].append({"id": 0, "name": "__background__"})
        data["images"].append(data["images"][0] | {"id": 9})
        data["annotations"].append(data["annotations"][0] | {"image_id": 9})
        data["annotations"].append({"image_id": 9, "category_id": 1, "bbox": PIT[1]})

    coco(root, "train", edit, attributes={"rotation": 90})
    coco(root, "valid", attributes={"rotation": 30})
    at_30 = [("valid", [("pit", (19, 16.3, 62, 47.3))])] * 2
    assert objects(root) == [*[("train", [TURNED])] * 2, ("train", [TURNED, PIT]), *at_30]
    assert check(root)["classes"] == ["pit"]


def test_losing_most_boxes_is_an_error(root):
    coco(root, "train", bbox=[400, 300, 60, 20])
    assert problem(root, "most-boxes-lost")[0] == "error"


def test_two_formats_are_both_read_or_named(root):
    coco(root, "train")
    beside(root, ".xml", voc(), STEMS[3:])
    assert (objects(root), check(root)["format"]) == (everywhere(PIT), "coco+voc")
    for path in root.glob("valid/*.xml"):
        path.unlink()
    yolo(root, stems=STEMS[3:])
    assert problem(root, "two-formats")[:2] == ("error", "data.yaml")
    assert "remove this folder" not in str(check(root))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("via.json", {"a.jpg1": {"regions": [{"shape_attributes": {}}]}}, "VGG"),
        ("export.json", [{"annotations": [{"result": [{"from_name": "x"}]}]}], "Label Studio"),
        ("_annotations.createml.json", [{"annotations": [{"coordinates": {}}]}], "Create ML"),
        ("boxes.csv", "filename,class,xmin,ymin,xmax,ymax", "CSV"),
        ("label_2/a.txt", "Car 0 0 -1.5 5 7 9 9 1 1 4 0 1 46 -1.5", "KITTI"),
        ("annotations.xml", "<annotations><track/></annotations>", "CVAT for video"),
    ],
)
def test_a_format_that_is_not_read_is_named(root, name, content, words):
    save_noise(root / "a.jpg")
    put(root / name, content)
    (first, *_) = check(root)["problems"]
    assert (first["severity"], first["file"], words in first["message"]) == (
        "error",
        str(root / name),
        True,
    )


def as_png(mask):
    Image.fromarray(mask.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def test_labelmes_shapes(root):
    pieces = ([[20, 30], [30, 30], [30, 50]], [[70, 30], [80, 30], [80, 50]])
    shapes = labelme(
        {"shape_type": "rectangle", "points": [[80, 30], [20, 50]]},
        *({"points": points, "group_id": 0} for points in pieces),
        {"shape_type": "circle", "points": [[100, 50], [106, 58]]},
        {"shape_type": "point", "points": [[1, 1]]},
        {"label": "__ignore__", "points": pieces[0]},
    )
    beside(root, ".json", shapes | {"imagePath": "..\\old\\name.jpg"})
    assert objects(root) == everywhere(PIT, PIT, ("pit", (90, 40, 20, 20)))
    assert problem(root, "unread-shapes")[0] == "warning"


def test_cvats_shapes(root):
    cvat(
        root,
        '<box label="pit" xtl="20" ytl="30" xbr="80" ybr="50" rotation="90.00"/><tag label="x"/>'
        '<ellipse label="pit" cx="50" cy="40" rx="30" ry="10" rotation="90"/>'
        '<polygon label="pit" points="20,30;80,30;50,50"/>',
    )
    assert objects(root) == everywhere(TURNED, TURNED, PIT)
    cvat(root, '<polyline label="pit" points="20,30;80,30"/>')
    assert problem(root, "unread-shapes")[0] == "error"


@given(st.integers(0, 10**6), st.integers(0, 195), st.integers(0, 95))
def test_a_mask_arrives_pixel_for_pixel(tmp_path_factory, seed, left, top):
    (mask := np.random.default_rng(seed).random((7, 9)) < 0.5)[0, 0] = True
    (whole := np.zeros((110, 210), bool))[top : top + 7, left : left + 9] = mask
    edges = np.flatnonzero(np.diff(mask.ravel(), prepend=False))
    runs = ", ".join(map(str, np.diff(edges, prepend=0, append=mask.size)))
    root = tmp_path_factory.mktemp("masks")
    if seed % 2:
        cvat(
            root, f'<mask label="pit" rle="{runs}" left="{left}" top="{top}" width="9" height="7"/>'
        )
    else:
        points = [[left, top], [left + 8, top + 6]]
        beside(
            root, ".json", labelme({"shape_type": "mask", "points": points, "mask": as_png(mask)})
        )
    (annotation,) = samples(root)[1][0][1].annotations
    assert np.array_equal(decode_mask(annotation.mask), whole[:100, :200])


WORDS = st.sampled_from(["", "pit", "3", "-1", "1e99", "1,2;3", "0,4", "1,2;9,9;4,7", "nan"])
VALUES = st.recursive(st.none() | st.integers(-5, 300) | WORDS, lambda v: st.lists(v, max_size=3))
KINDS = st.sampled_from(["polygon", "rectangle", "circle", "mask", "box", "ellipse", "line"])
NAMES = [
    "xtl",
    "ytl",
    "xbr",
    "ybr",
    "cx",
    "cy",
    "rx",
    "ry",
    "rle",
    "left",
    "top",
    "width",
    "height",
    "points",
    "rotation",
    "group_id",
]


@given(
    KINDS,
    st.dictionaries(st.sampled_from(["label", "points", "mask", "group_id"]), VALUES),
    st.dictionaries(st.sampled_from(NAMES), WORDS),
)
def test_any_shape_is_read_or_named(tmp_path_factory, kind, fields, attributes):
    root = tmp_path_factory.mktemp("any")
    beside(root / "a", ".json", labelme({"shape_type": kind, "points": [[1, 2], [9, 9]]} | fields))
    text = " ".join(f'{k}="{v}"' for k, v in (dict.fromkeys(NAMES, "2") | attributes).items())
    cvat(root / "b", f'<{kind} label="pit" {text}/>')
    for result in map(check, root.iterdir()):
        assert result["ok"] or result["problems"][0]["severity"] == "error"
        assert not result["ok"] or result["splits"]["train"] == {"images": 3, "objects": 3}


def test_check_draws_each_class_where_its_label_lies(root, tmp_path):
    beside(root, ".xml", voc().replace("pit", "../pit"))
    for path in root.rglob("*.jpg"):
        Image.open(path).point(lambda value: value // 8).save(path)
    done = coach("check", root, "--model=compact", "--draw", tmp_path / "drawn", "--json")
    path = tmp_path / "drawn/1-___pit.jpg"
    assert json.loads(done.stdout)["drawn"] == [str(path)]
    sheet, scale = Image.open(path), 480 / 200
    blue = [sheet.getpixel((3 + x * scale, 2 + 40 * scale))[2] > 100 for x in (20, 50, 79)]
    assert blue == [True, False, True]
    assert "Choose another" in coach("check", root, "--draw", root / "drawn").stderr
