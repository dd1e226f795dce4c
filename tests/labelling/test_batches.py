import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from coach_runtime.storage import file_sha256
from tests.stored import RELEASE, unpack
from tests.support.helpers import coach, read_json


@pytest.mark.parametrize("with_images", [True, False])
def test_a_browser_gets_upright_copies_and_their_labels_go_to_the_originals(
    home, tmp_path, with_images
):
    stored = unpack(RELEASE, home)
    photo = Image.open(min(stored.datasets.glob("parts/valid/*.jpg")))
    (new := tmp_path / "new").mkdir()
    rng = np.random.default_rng(0)
    pictures = [Image.fromarray(rng.integers(60, 200, (6, 8), np.uint8)) for _ in range(3)]
    plain, scan, turned = (one.resize(photo.size, Image.Resampling.BICUBIC) for one in pictures)
    plain.save(new / "plain.jpg")
    scan.save(new / "scan.tif")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turned.transpose(Image.Transpose.ROTATE_90).save(new / "turned.jpg", exif=exif)
    batch = tmp_path / "batch"
    assert coach("review", "parts", new, "--out", batch).exit_code == 0

    copies = [Image.open(path) for path in sorted(batch.glob("images/*"))]
    assert [(one.format, one.size, len(one.getexif())) for one in copies] == [
        (kind, photo.size, 0) for kind in ("JPEG", "PNG", "PNG")
    ]
    coco = read_json(batch / "prelabels.coco.json")
    box = {"category_id": coco["categories"][0]["id"], "bbox": [4, 4, 20, 9]}
    coco["annotations"] = [box | {"image_id": image["id"]} for image in coco["images"]]
    (export := tmp_path / "export").mkdir()
    (export / "result.json").write_text(json.dumps(coco))
    if with_images:
        shutil.copytree(batch / "images", export / "images")
    assert coach("labels", "add", "parts", export).exit_code == 0
    (added,) = stored.labels("parts").in_use()
    assert {one.sha256 for one in added.samples} == set(map(file_sha256, new.iterdir()))
    assert "no new images" in coach("review", "parts", new).stderr
