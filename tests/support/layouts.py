"""Writes a Roboflow COCO dataset again as other tools would, with links for its images."""

import json
from xml.sax.saxutils import escape

import yaml

from tests.support.helpers import ANNOTATIONS, read_json


class Source:
    def __init__(self, folder):
        self.splits = {}
        for path in sorted(folder.glob(f"*/{ANNOTATIONS}")):
            coco = read_json(path)
            names = {c["id"]: c["name"] for c in coco["categories"]}
            images = {
                i["id"]: i | {"path": path.parent / i["file_name"], "objects": []}
                for i in coco["images"]
            }
            for a in coco["annotations"]:
                images[a["image_id"]]["objects"].append((names[a["category_id"]], a["bbox"]))
            self.splits[path.parent.name] = list(images.values())
        self.images = [image for images in self.splits.values() for image in images]
        self.classes = sorted({name for image in self.images for name, _ in image["objects"]})


def write(path, text, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, **options)


def link(images, folder, rename=str):
    folder.mkdir(parents=True, exist_ok=True)
    for image in images:
        (folder / rename(image["file_name"])).symlink_to(image["path"])


def coco_text(source, images, prefix="", id_=int, bare=False):
    sizes = [] if bare else ["width", "height"]
    entries = [
        {"id": id_(n), "file_name": prefix + image["file_name"], **{k: image[k] for k in sizes}}
        for n, image in enumerate(images)
    ]
    annotations = [
        {"image_id": n, "category_id": 10 + 3 * source.classes.index(name), "bbox": box}
        | ({} if bare else {"id": 0, "segmentation": [], "iscrowd": "0", "area": float("nan")})
        for n, image in enumerate(images)
        for name, box in image["objects"]
    ]
    categories = [{"id": id_(10 + 3 * n), "name": name} for n, name in enumerate(source.classes)]
    return json.dumps(
        {"annotations": annotations, "categories": categories, "images": entries[::-1]}
    )


def classic(source, root):
    for split, images in source.splits.items():
        name = f"{split.replace('valid', 'val')}2017"
        link(images, root / name)
        write(root / f"annotations/instances_{name}.json", coco_text(source, images))
        write(root / f"annotations/captions_{name}.json", '{"images": []}')


def cvat(source, root):
    for split, images in source.splits.items():
        name = split.replace("valid", "validation").capitalize()
        link(images, root / "images" / name)
        text = coco_text(source, images, id_=str)
        write(root / f"annotations/instances_{name}.json", text, encoding="utf-16")


def label_studio(source, root):
    link(source.images, root / "images")
    prefix = "..\\..\\label-studio\\media\\upload\\1\\"
    write(root / "result.json", coco_text(source, source.images, prefix), encoding="utf-8-sig")


def one_file(source, root):
    for split, images in source.splits.items():
        link(images, root / split)
    write(root / "labels_my-project.json", coco_text(source, source.images))


def fiftyone(source, root):
    for split, images in source.splits.items():
        link(images, root / split / "data")
        write(root / split / "labels.json", coco_text(source, images, bare=True))


def unzipped(source, root):
    for split, images in source.splits.items():
        link(images, folder := root / "my test export" / split.upper(), lambda n: n[:-3] + "JPG")
        write(folder / ANNOTATIONS, coco_text(source, images, "C:\\Users\\x\\"))
        write(root / "__MACOSX" / split / ANNOTATIONS, "\0")
        write(folder / ".DS_Store", "\0")


def yolo_labels(source, images, folder, polygons=False, **options):
    for image in images:
        lines, sides = [], (image["width"], image["height"])
        for name, (x, y, w, h) in image["objects"]:
            box = (x + w / 2, y + h / 2, w, h)
            values = (x, y, x + w, y, x + w, y + h, x, y + h) if polygons else box
            shares = (f"{value / sides[n % 2]:.6f}" for n, value in enumerate(values))
            lines.append(" ".join([str(source.classes.index(name)), *shares]))
        write(folder / f"{image['path'].stem}.txt", "\n".join(lines), **options)


def roboflow_yolo(source, root):
    for split, images in source.splits.items():
        link(images, root / split / "images")
        yolo_labels(source, images, root / split / "labels", newline="\r\n")
    places = {"train": "../train/images", "val": "../valid/images", "test": "../test/images"}
    write(root / "data.yaml", yaml.dump(places | {"names": source.classes}))


def ultralytics_polygons(source, root):
    for split, images in source.splits.items():
        link(images, root / "images" / split)
        yolo_labels(source, images, root / "labels" / split, polygons=True, encoding="utf-16")
    places = {split.replace("valid", "val"): f"images/{split}" for split in source.splits}
    names = dict(enumerate(source.classes))
    write(root / "cells.yaml", yaml.dump({"path": "/elsewhere/cells", **places, "names": names}))


def darknet(source, root):
    write(root / "obj.names", "\n".join(source.classes) + "\n")
    link(source.images, root / "obj_data")
    yolo_labels(source, source.images, root / "obj_data")
    for split, images in source.splits.items():
        write(root / f"{split}.txt", "\n".join(f"data/obj_data/{i['file_name']}" for i in images))


def voc_labels(images, folder, first=0, **options):
    for image in images:
        parts = [f"<filename>stale.jpg</filename><size><width>{image['width']}</width></size>"]
        parts += ["<source><database>roboflow.com</database></source>"] * first
        for name, (x, y, w, h) in image["objects"]:
            edges = {"xmin": x, "xmax": x + w, "ymin": y, "ymax": y + h}
            box = "".join(f"<{edge}>{value + first}</{edge}>" for edge, value in edges.items())
            parts.append(f"<object><name>{escape(name)}</name><bndbox>{box}</bndbox></object>")
        text = f'<?xml version="1.0" encoding="utf-8"?>\n<annotation>{"".join(parts)}</annotation>'
        write(folder / f"{image['path'].stem}.xml", text, **options)


def voc(source, root):
    root = root / "VOCdevkit/VOC2012"
    link(source.images, root / "JPEGImages")
    voc_labels(source.images, root / "Annotations", encoding="utf-16")
    for split, images in {"trainval": source.images, **source.splits}.items():
        stems = "\n".join(image["path"].stem for image in images)
        write(root / f"ImageSets/Main/{split.replace('valid', 'val')}.txt", stems)


def roboflow_voc(source, root):
    for split, images in source.splits.items():
        link(images, root / split)
        voc_labels(images, root / split, first=1)


LAYOUTS = {
    **dict.fromkeys([classic, cvat, label_studio, one_file, fiftyone, unzipped], "coco"),
    **dict.fromkeys([roboflow_yolo, ultralytics_polygons, darknet], "yolo"),
    **dict.fromkeys([voc, roboflow_voc], "voc"),
}
