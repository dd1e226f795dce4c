"""Pre-labels as Label Studio's own tasks. Its COCO converter would give each mask a box as well."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from coach_runtime.storage import write_json

_IMAGES = "/data/local-files/?d=images/"  # With the batch as its document root.


def write_tasks(coco: Mapping[str, Any], has_masks: bool, folder: Path) -> None:
    names = {category["id"]: category["name"] for category in coco["categories"]}
    tool = "PolygonLabels" if has_masks else "RectangleLabels"
    kind, tasks = tool.lower(), []
    for image in coco["images"]:
        size = image["width"], image["height"]
        regions = [
            {
                "id": str(one["id"]),
                "type": kind,
                "from_name": "label",
                "to_name": "image",
                "original_width": size[0],
                "original_height": size[1],
                "score": one["score"],
                "value": _shape(one, size, has_masks) | {kind: [names[one["category_id"]]]},
            }
            for one in coco["annotations"]
            if one["image_id"] == image["id"]
        ]
        prediction = {"model_version": f"coach {coco['info']['model']}", "result": regions}
        tasks.append({"data": {"image": _IMAGES + image["file_name"]}, "predictions": [prediction]})
    write_json(folder / "label-studio.json", tasks)
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image")
    labels = ElementTree.SubElement(view, tool, name="label", toName="image")
    for name in names.values():
        ElementTree.SubElement(labels, "Label", value=name)
    ElementTree.ElementTree(view).write(folder / "label-studio.xml", encoding="utf-8")


def _shape(
    annotation: Mapping[str, Any], size: tuple[int, int], as_polygon: bool
) -> dict[str, Any]:
    """In percent of the image. A region is one polygon, so a mask gives its largest piece."""

    def percent(values: list[float]) -> list[float]:
        return [round(100 * value / size[n % 2], 4) for n, value in enumerate(values)]

    x, y, width, height = percent(annotation["bbox"])
    if not as_polygon:
        return {"x": x, "y": y, "width": width, "height": height, "rotation": 0}
    corners = [x, y, x + width, y, x + width, y + height, x, y + height]
    points = next(map(percent, annotation["segmentation"]), corners)
    return {"points": list(zip(points[::2], points[1::2], strict=True))}
