"""`compact` in podman, judged on images that it never trained on."""

import json
import re
import shutil
import sys

import dagster as dg
import pytest
from PIL import Image, ImageDraw

from benchmarks.line import Server
from coach_pipeline import Compact, ImagePrompt, InputError, load_model
from coach_pipeline.datasets.synthetic import write_synthetic_scratches
from coach_pipeline.definitions import defs
from coach_pipeline.home.layout import Home
from coach_runtime.storage import file_sha256
from tests.support.helpers import (
    ANNOTATIONS,
    BIN,
    coach,
    pycocotools_ap,
    read_json,
    run,
    wait_until,
)

pytestmark = [pytest.mark.podman, pytest.mark.weights]
SMALL = {"image_size": 139, "num_epochs": 2, "epoch_size": 320, "time_limit": 0}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work = tmp_path_factory.mktemp("compact")
    write_synthetic_scratches(work / "parts", train=40, valid=12, boldness=3)
    (work / "parts/coach.yaml").write_text(json.dumps({"model": "auto", "processes": 1}))
    Home(work / "coach_home").create("auto")
    params = SMALL | {"precisions": ["int8"]}
    (work / "coach_home/coach.yaml").write_text(json.dumps({"params": params}))
    shutil.copytree(work / "parts/valid", work / "photos", ignore=shutil.ignore_patterns("*.json"))
    script = (
        f"cd {work}; PATH={BIN}:$PATH; coach train parts --model auto; coach models export parts"
    )
    done = run("sh", "-ec", script, COACH_HOME=work / "coach_home", DAGSTER_HOME="")
    assert done.returncode == 0, done.stderr
    assert "Chose compact, because" in done.stderr
    assert "resized to 160 x 128, and gives boxes and masks" in done.stderr
    return work


@pytest.fixture
def current(work):
    return work / "coach_home/models/parts/current"


def test_it_learns_boxes_and_masks_as_pycocotools_scores_them(work, current):
    (run_dir,) = work.glob("coach_home/runs/parts/*/")
    metrics, found = read_json(current / "metrics.json"), read_json(run_dir / "predictions.json")
    truth = read_json(work / "parts/valid" / ANNOTATIONS)
    for kind, prefix in (("bbox", ""), ("segm", "mask_")):
        assert metrics[f"{prefix}ap50"] == pytest.approx(pycocotools_ap(truth, found, kind)[1])
        assert metrics[f"{prefix}ap50"] > 0.8
    (choice,) = read_json(current / "model.json")["precisions"].values()
    assert choice["scores"]["int8"]["ap"] == pytest.approx(choice["scores"]["fp32"]["ap"], abs=0.05)


def test_the_demo_drives_a_station_with_a_simulated_plc(work, current):
    home = {"COACH_HOME": work / "coach_home", "DAGSTER_HOME": ""}
    done = run(BIN / "coach", "demo", work / "parts", "--station", "--json", **home)
    station, model = json.loads(done.stdout)["station"], load_model(current)
    frames = sorted(work.glob("coach_home/demo-station/camera/*"))
    told = [(part["part_id"], part["verdict"]) for part in station["parts"]]
    assert told == [(frame.stem, model.inspect(frame).verdict) for frame in frames]
    assert (
        len(told),
        "Acknowledged" in run(BIN / "coach", "trace", told[0][0], **home).stdout,
    ) == (12, True)
    shutil.rmtree(work / "coach_home/inspections")


def test_a_prompt_picks_a_class_and_free_text_lists_them(work, current):
    model, photo = Compact.load(current), min(work.glob("photos/*"))
    everything = model.infer(ImagePrompt(photo, min_confidence=0.1))
    for name in model.classes:
        own = model.infer(ImagePrompt(photo, name.upper(), min_confidence=0.1))
        assert own.to_coco() == everything.filter(name).to_coco()
    with pytest.raises(InputError, match=r"'a dent'\. It finds only its classes: scratch, pit"):
        model.infer(ImagePrompt(photo, "a dent"))
    assert "classes: scratch, pit" in coach("predict", current, photo, "--prompt", "x").stderr


def test_predict_takes_a_datasets_name(work, current, monkeypatch):
    monkeypatch.setenv("COACH_HOME", str(work / "coach_home"))
    by_name, by_path = (coach("predict", model, work / "photos") for model in ("parts", current))
    assert (by_name.exit_code, by_name.stdout) == (0, by_path.stdout)


def test_the_exported_folder_is_small_and_gives_the_same_masks(work, current):
    photo, folder = min(work.glob("photos/*")), work / "parts-v1"
    assert sum(path.stat().st_size for path in folder.rglob("*")) < 30e6
    theirs = json.loads(run(sys.executable, folder / "predict.py", photo).stdout)["detections"]
    ours = load_model(current).infer(photo)
    assert [one["segmentation"] for one in theirs] == list(ours.mask_rles)
    line = json.loads(coach("predict", current, photo, "--format", "jsonl").stdout)
    assert [one["area"] for one in line["detections"]] == ours.masks.sum(axis=(1, 2)).tolist() != []


def test_a_class_that_it_does_not_know_counts_as_missed(work, current):
    result = coach("evaluate", current, work / "parts", "--json", "--set", "rename.pit=hole")
    scores = {
        row["class"]: row["ap50"] for row in json.loads(result.stdout)["metrics"]["per_class"]
    }
    assert (scores["hole"], scores["scratch"] > 0.7) == (0, True)


def test_rules_and_a_pinned_threshold_travel_with_new_versions(work, home):
    shutil.copytree(work / "coach_home", home, symlinks=True)
    current, photos = home / "models/parts/current", sorted(work.glob("photos/*"))

    def train(*settings):
        return coach("train", work / "parts", "--json", *(f"--set={one}" for one in settings))

    assert "Did you mean 'pit'" in train("rules.ignore=pits").stderr
    rules = "rules.ignore=pit", "goal=escapes <= 10%"
    result, model = json.loads(train(*rules).stdout), load_model(current)
    truth = read_json(work / "parts/valid" / ANNOTATIONS)["annotations"]
    is_faulty = [
        any(a["image_id"] == n and a["category_id"] == 1 for a in truth) for n in range(1, 13)
    ]
    pairs = [
        (faulty, model.inspect(p).verdict) for faulty, p in zip(is_faulty, photos, strict=True)
    ]
    assert (result["promoted"], (False, "ok") in pairs) == (True, True)
    assert result["metrics"]["escape_rate"] == pairs.count((True, "ok")) / sum(is_faulty)
    assert result["metrics"]["false_reject_rate"] == pairs.count((False, "nok")) / (
        12 - sum(is_faulty)
    )
    assert "black" in model.inspect(Image.open(photos[0]).point(lambda v: v // 6)).reason

    assert "Escapes: 100.0%" in coach("models", "threshold", "parts", 0.999).stderr
    pinned = load_model(current).inspect(photos[is_faulty.index(True)])
    assert (pinned.verdict, pinned.model_version) == ("ok", 3)
    assert "pins by hand" in json.loads(train(*rules).stdout)["reasons"][0]
    assert coach("clean", "--keep=0").exit_code == 0
    listed = read_json(current / "dataset.json")["splits"]["valid"]["samples"]
    assert [sample["sha256"] for sample in listed] == [*map(file_sha256, photos)]


def test_with_good_parts_it_rejects_a_kind_that_nobody_labelled(work, current, home, tmp_path):
    assert "unknown_threshold" not in read_json(current / "model.json")
    write_synthetic_scratches(parts := tmp_path / "parts", train=20, valid=12, boldness=3, good=20)
    write_synthetic_scratches(new := tmp_path / "new", train=0, valid=0, seed=5, good=10)
    brief = SMALL | {"num_epochs": 1, "epoch_size": 16, "learning_rate": 1e-6, "processes": 1}
    settings = [f"--set={name}={value}" for name, value in brief.items()]
    result = coach("train", parts, "--model=compact", f"--set=checkpoint={current}", *settings)
    assert result.exit_code == 0, result.stderr

    live = home / "models/parts/current"
    model = load_model(live)
    good = [Image.open(path) for path in sorted(new.glob("train/good/*"))]
    assert [model.inspect(photo).verdict for photo in good].count("ok") >= 9
    for seed, photo in enumerate(good):
        ImageDraw.Draw(photo).rectangle((20 * seed + 30, 60, 20 * seed + 60, 90), (150, 130, 190))
    results = [model.inspect(photo) for photo in good]
    assert {one.label for one in results} == {"unknown"}
    left, top, right, bottom = results[0].regions.boxes[0]
    assert 0 <= left < 45 < right < 130
    assert 0 <= top < 75 < bottom < 160

    assert coach("models", "threshold", "parts", 0.999, "--class=unknown").exit_code == 0
    assert load_model(live).inspect(good[0]).label != "unknown"


def test_the_lines_images_make_the_next_model(work, home, tmp_path, webhook):
    """Serve, a drift alarm, a batch, corrections, a retrain, and the server on the new version."""
    shutil.copytree(work / "coach_home", home, symlinks=True)
    settings = {"start_from": "current", "settle_seconds": 0, "params": SMALL | {"num_epochs": 1}}
    (home / "coach.yaml").write_text(json.dumps(settings))
    write_synthetic_scratches(line := tmp_path / "line", train=50, valid=0, seed=3, boldness=3)
    for path in (photos := sorted(line.glob("train/*.jpg"))):  # The lamp has aged.
        Image.open(path).point(lambda level: level * 0.65).save(path, quality=90)
    instance = dg.DagsterInstance.ephemeral()
    instance.add_dynamic_partitions("datasets", ["parts"])

    def requests_of(sensor, cursor=None):
        context = dg.build_sensor_context(instance, cursor, definitions=defs)
        with dg.partition_loading_context(dynamic_partitions_store=instance):
            tick = defs.resolve_sensor_def(sensor).evaluate_tick(context)
        return tick.run_requests, tick.cursor

    with Server(home / "inspections/parts", "parts") as server:
        assert "too few to tell" in server.ask("/drift")[1]["message"]
        answers = [server.ask("/inspect", path.read_bytes())[1] for path in photos]
        assert "darker" in server.ask("/drift")[1]["changes"]
        (score,) = re.findall(rb"\ncoach_drift_score (.*)", server.ask("/metrics")[1])
        assert float(score) >= 1
        marked = answers[0]["image_sha256"]
        assert server.ask(f"/marks?image_sha256={marked}&verdict=ok", b"")[0] == 200
        assert server.ask(f"/marks?image_sha256={'0' * 64}&verdict=ok", b"")[0] == 404

        (request,), cursor = requests_of("inspection_logs")
        result = defs.resolve_job_def("review_the_line").execute_in_process(
            instance=instance, partition_key="parts", asset_selection=request.asset_selection
        )
        assert [check.passed for check in result.get_asset_check_evaluations()] == [False]
        assert [(call["event"], "darker" in call["message"]) for call in webhook] == [
            ("drifted", True)
        ]
        assert not requests_of("inspection_logs", cursor)[0]
        page = "http://127.0.0.1:8100/?dataset=parts&collection=batch-"
        assert (webhook[0]["review_url"], page in webhook[0]["message"]) == (page, True)
        for asset, url in (("drift", page), ("review_batch", f"{page}1")):
            (made,) = result.asset_materializations_for_node(asset)
            assert made.metadata["review"].url == url

        batch = home / "review/parts/1"
        coco = read_json(batch / "prelabels.coco.json")
        reasons = read_json(batch / "batch.json")["reasons"]
        assert (len(reasons), reasons[f"{marked[:16]}-{marked[:8]}.jpg"]) == (30, "marked as wrong")
        assert "Model-labelled" in coco["info"]["description"]
        assert all(len(one["segmentation"][0]) >= 6 for one in coco["annotations"] if one["area"])
        tasks, first = read_json(batch / "label-studio.json"), coco["annotations"][0]
        task, image = tasks[first["image_id"] - 1], coco["images"][first["image_id"] - 1]
        assert task["data"]["image"].endswith(f"=images/{image['file_name']}")
        x, y = task["predictions"][0]["result"][0]["value"]["points"][0]
        corner = [x * image["width"] / 100, y * image["height"] / 100]
        assert corner == pytest.approx(first["segmentation"][0][:2], abs=0.01)
        truth, ids = read_json(line / "train" / ANNOTATIONS), {}
        for image in coco["images"]:
            sha256 = file_sha256(batch / "images" / image["file_name"])
            ids[[one["image_sha256"] for one in answers].index(sha256) + 1] = image["id"]
        coco["annotations"] = [
            a | {"image_id": ids[a["image_id"]]}
            for a in truth["annotations"]
            if a["image_id"] in ids
        ]
        (export := tmp_path / "instances_default.json").write_text(json.dumps(coco | {"info": {}}))
        assert not requests_of("dataset_folders")[0]
        assert coach("labels", "add", "parts", export).exit_code == 0

        (request,), _ = requests_of("dataset_folders")
        job = defs.resolve_job_def("train_and_promote")
        assert job.execute_in_process(
            instance=instance, partition_key=request.partition_key
        ).success
        assert webhook[-1]["event"] == "promoted", webhook[-1]["message"]
        wait_until(lambda: server.ask("/health")[1]["model_version"] == 2)
        for path in photos[:25]:
            assert server.ask("/inspect", path.read_bytes())[1]["model_version"] == 2
        assert "unlike anything seen" not in server.ask("/drift")[1]["changes"]
    splits = read_json(home / "models/parts/current/dataset.json")["splits"]
    assert [len(split["samples"]) for split in splits.values()] == [70, 12]
