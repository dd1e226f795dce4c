"""The sensor's and the schedule's decisions, with real Dagster storage and no training."""

import os
import shutil
import stat
import zipfile

import dagster as dg
import pytest
from dagster._core.definitions.partitions.context import partition_loading_context
from dagster._core.test_utils import create_run_for_test
from hypothesis import given
from hypothesis import strategies as st

from coach_pipeline import CoachError, CocoRoboflow, DatasetError
from coach_pipeline.datasets.index.archives import unpack
from coach_pipeline.definitions import defs
from coach_pipeline.defs.instance import open_instance
from coach_pipeline.home.layout import Home
from coach_pipeline.stages.project import Project
from coach_pipeline.triggers import attempts, watch
from tests.support.helpers import ANNOTATIONS, coach


@pytest.fixture
def parts(home, dataset):
    (home / "datasets").mkdir(parents=True)
    (home / "coach.yaml").write_text("settle_seconds: 0\nrunner: local\n")
    return dataset.rename(home / "datasets" / "parts")


@pytest.fixture
def tick(parts):
    """Evaluates the sensor, and leaves what each requested run would: a record, and an attempt."""

    def tick(begin=True):
        context = dg.build_sensor_context(instance, definitions=defs)
        with partition_loading_context(dynamic_partitions_store=instance):
            tick.result = defs.resolve_sensor_def("dataset_folders").evaluate_tick(context)
        for request in tick.result.dynamic_partitions_requests or []:
            instance.add_dynamic_partitions("datasets", request.partition_keys)
        for request in tick.result.run_requests:
            tags = {"dagster/run_key": request.run_key}
            run = create_run_for_test(instance, status=dg.DagsterRunStatus.CANCELED, tags=tags)
            if begin:
                attempts.begin(Home(), request.partition_key, run.run_id)
        return [request.partition_key for request in tick.result.run_requests]

    with dg.DagsterInstance.ephemeral() as instance:
        yield tick


def test_each_content_gets_one_run_and_earlier_content_one_more(parts, home, tick):
    assert (tick(), tick()) == (["parts"], [])
    path = parts / "train" / ANNOTATIONS
    first, times = path.read_bytes(), path.stat()
    (parts / "train/.DS_Store").write_text("x")
    (home / "state/watch.json").write_text("damaged")
    assert tick() == []
    for content in (first.replace(b'"category_id": 1', b'"category_id": 2', 1), first) * 2:
        path.write_bytes(content)  # Of the same size, and as old.
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert (tick(), tick()) == (["parts"], [])


def test_a_run_that_was_cancelled_in_the_queue_is_not_asked_for_again(tick):
    assert (tick(begin=False), tick()) == (["parts"], [])


def test_a_run_by_hand_counts_as_that_contents_run(tick):
    attempts.begin(Home(), "parts", "by hand")
    assert tick() == []


def test_a_hidden_file_that_grows_is_a_copy_in_progress(parts, home, tick, monkeypatch):
    (home / "coach.yaml").write_text("settle_seconds: 30")
    now = [1e9]
    monkeypatch.setattr(watch.time, "time", lambda: now[0])
    for size in range(3):
        (parts / "train/.big.jpg.Xy12ab").write_bytes(b"x" * size)
        assert tick() == []
        assert tick.result.skip_message == "Waiting for parts to settle."
        now[0] += 31
    assert tick() == ["parts"]


def test_what_is_temporary_empty_or_badly_named_is_left_out(parts, tick):
    for name in (".hidden", "a.partial", "b.tmp", "~c", "__MACOSX", "tmpab12_cd9", "a,b"):
        shutil.copytree(parts, parts.with_name(name))
    kept = ["-x", "temperature", 'é: "q"']
    for name in kept:
        parts.with_name(name).symlink_to(parts)
    parts.with_name("empty").mkdir()
    (parts / "loop").symlink_to(parts.parent.parent)
    assert sorted(tick()) == sorted([*kept, "parts"])
    assert tick() == []
    assert "'a,b' cannot name a dataset" in tick.result.skip_message


def test_a_mistake_in_the_homes_settings_holds_runs_until_it_is_mended(home, tick):
    (home / "coach.yaml").write_text("settle_secs: 0")
    assert tick() == []
    assert f"{home / 'coach.yaml'}: Unknown setting 'settle_secs'" in tick.result.skip_message
    (home / "coach.yaml").write_text("settle_seconds: 0")
    assert tick() == ["parts"]


def test_hashing_that_runs_out_of_time_goes_on_where_it_stopped(parts, monkeypatch):
    monkeypatch.setattr(attempts, "_CHUNK", 10_000)
    listing = attempts.list_dataset(Home(), "parts")
    whole = listing.content()
    listing.index.unlink()
    chunks = sum(-(-size // 10_000) for size, _, _ in listing.stamps.values())
    assert [listing.content(deadline=0) for _ in range(chunks)] == [None] * (chunks - 1) + [whole]


def test_the_schedule_names_what_changed(parts, home, tmp_path):
    def decision():
        (only,) = watch.decide_all(Home(), busy=(), was_requested=lambda key: False).values()
        return only

    def run(failure=None):
        attempts.begin(Home(), "parts", "id")
        assert decision() == (True, "its last run did not finish")
        attempts.end(Project(Home(), "parts", {}), "id", failure)

    def set_(line):
        with (home / "coach.yaml").open("a") as settings:
            print(line, file=settings)

    base = tmp_path / "base"
    base.mkdir()
    for name in ("config.json", "model.safetensors"):
        (base / name).touch()
    set_(f"params: {{checkpoint: {base}}}")
    assert decision() == (True, "the data changed")
    run()
    (parts / "train" / ANNOTATIONS).touch()
    assert decision()[1].endswith("are unchanged")
    (base / "config.json").write_text("{}")
    set_("device: cpu")
    assert decision() == (True, "the settings and the base weights changed")
    run()
    set_("retrain: true")
    assert decision() == (True, "retrain is on")
    run("No labels")
    assert decision() == (False, "nothing has changed since it failed: No labels")
    (parts / "coach.yaml").write_text("cron: '@daily'")
    run_anyway, _ = decision()
    attempts.begin(Home(), "parts", "id")
    assert run_anyway
    assert f"{parts / 'coach.yaml'}: cron holds for every dataset" in decision()[1]


def test_the_schedules_tick_asks_for_a_run_or_says_why_not(parts):
    def tick():
        with open_instance(Home()) as instance:
            context = dg.build_schedule_context(instance, repository_def=defs.get_repository_def())
            with partition_loading_context(dynamic_partitions_store=instance):
                return defs.resolve_schedule_def("retraining").evaluate_tick(context)

    (request,) = tick().run_requests
    assert (request.partition_key, request.tags["coach/reason"]) == ("parts", "the data changed")
    (parts / "coach.yaml").write_text("auto_train: false")
    assert tick().skip_message == "Skipped parts: auto_train is off."


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_zip_file_is_the_same_dataset_as_its_folder(parts, tick, wrapped):
    expected = CocoRoboflow.validate(parts).fingerprint
    archive = parts.with_name("Parts v2.coco.ZIP")
    with zipfile.ZipFile(archive, "w") as zipped:
        zipped.writestr("__MACOSX/._parts", "")
        for path in parts.rglob("*"):
            zipped.write(path, path.relative_to(parts.parent if wrapped else parts))
    shutil.rmtree(parts)
    assert tick() == ["Parts v2.coco"]
    assert Project(Home(), "Parts v2.coco", {}).dataset.fingerprint == expected
    assert list(archive.parent.iterdir()) == [archive]
    assert coach("check", archive).exit_code == 0


@pytest.mark.parametrize("broken", ["train/synthetic_train_001.jpg", "coach.yaml"])
@pytest.mark.parametrize("content", ["[", "valid_share: 7"])
def test_a_fault_in_a_zip_file_names_the_zip_and_the_path_inside_it(parts, broken, content):
    (parts / broken).write_text(content)
    archive = shutil.make_archive(parts.with_name("zipped"), "zip", parts.parent, parts.name)
    with pytest.raises(CoachError) as raised:
        _ = Project(Home(), "zipped", {}).dataset
    for said in (str(raised.value), coach("check", archive).output):
        assert (f"{archive}/{parts.name}/{broken}" in said, "unpacked" in said) == (True, False)


@pytest.mark.parametrize(
    ("name", "mode", "size", "cause"),
    [
        ("train/../../out", 0, 1, "leads outside"),
        ("..\\out", 0, 1, "leads outside"),
        ("/out", 0, 1, "leads outside"),
        ("train/link", stat.S_IFLNK, 1, "is a link"),
        ("train/zeros", 0, 300 * 10**6, "past coach's limits"),
        ("x" * 300, 0, 1, "too long a name"),
    ],
)
def test_a_harmful_zip_file_is_refused_with_nothing_written(tmp_path, name, mode, size, cause):
    entry = zipfile.ZipInfo(name)
    entry.external_attr = mode << 16
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as zipped:
        zipped.writestr(entry, bytes(size), zipfile.ZIP_DEFLATED)
    with pytest.raises(DatasetError, match=f"bad.zip.*{cause}"):
        unpack(tmp_path / "bad.zip", tmp_path / "a" / "b")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["bad.zip"]


@given(st.dictionaries(st.integers(0, 260), st.integers(0, 255), max_size=4))
def test_a_damaged_zip_file_unpacks_or_is_refused_by_name(tmp_path, damage):
    with zipfile.ZipFile(path := tmp_path / "any.zip", "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("train/a.txt", "a" * 99)
        zipped.writestr("valid/b.txt", "b" * 99)
    path.write_bytes(bytes(damage.get(at, byte) for at, byte in enumerate(path.read_bytes())))
    try:
        outcome = unpack(path, tmp_path / "out").parent.name
    except DatasetError as error:
        outcome = str(error)
    assert outcome == "out" or str(path) in outcome
