"""The podman resource, in another project's definitions."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import dagster as dg
import pytest

from coach_pipeline import TrainerImage, TrainingError, Trm
from coach_pipeline.contract.events import Log, Started
from coach_pipeline.definitions import PodmanResource, with_prefix
from coach_pipeline.defs.relay import MAX_LINES
from coach_pipeline.recipes.catalogue import BUILT_IN
from coach_pipeline.training import process
from tests.support import manual
from tests.support.helpers import TINY_TRM, containers, run

GIB = 2**30


@pytest.fixture(autouse=True)
def puzzles(home, sudoku):
    return shutil.copytree(sudoku, home / "datasets" / "puzzles")


def launch(defs, instance=None, podman=None, **settings):
    settings["params"] = TINY_TRM | {"num_epochs": 2}
    config = {"vision_settings": {"config": settings}}
    if podman:
        config["vision_podman"] = {"config": podman}
    merged = dg.Definitions.merge(defs, dg.Definitions(resources={"podman": "theirs"}))
    return merged.resolve_job_def("vision_train_and_promote").execute_in_process(
        {"resources": config},
        partition_key="puzzles",
        instance=instance or dg.DagsterInstance.ephemeral(),
        raise_on_error=False,
    )


def failure_of(result):
    (failure,) = result.get_step_failure_events()
    return failure.step_key, failure.step_failure_data.user_failure_data.description


def test_the_launchpad_shows_each_field_with_its_type_and_meaning():
    job = with_prefix("vision").resolve_job_def("vision_train_and_promote")
    fields = job.resource_defs["vision_podman"].config_schema.config_type.fields
    assert list(fields) == ["runner", "image", "device", "gpus", "memory"]
    assert all(field.description for field in fields.values())
    assert {"cuda", "cpu"} < set(fields["device"].config_type.config_values)


@pytest.mark.parametrize(
    ("fields", "podman", "settings", "memory"),
    [
        ({}, {}, {}, "1g"),
        ({"memory": "2g"}, {}, {}, "2g"),
        ({"memory": "2g"}, {"device": "cpu"}, {}, "2g"),
        ({"memory": "2g"}, {"memory": "3g"}, {}, "3g"),
        ({"memory": "2g"}, {"memory": "3g"}, {"memory": "4g"}, "4g"),
        ({"memory": "2g"}, {}, {"memory": None}, None),
    ],
)
def test_a_field_overrides_the_files_and_yields_to_the_run(
    home, puzzles, fields, podman, settings, memory
):
    class Telling(PodmanResource):
        def run(self, request):
            context = request.context
            raise TrainingError(json.dumps([context.runner, context.image, context.memory]))

    (home / "coach.yaml").write_text("runner: local\nmemory: 1g")
    (puzzles / "coach.yaml").write_text("runner: podman\nmemory: 9g\nimage: theirs")
    result = launch(with_prefix("vision", podman=Telling(**fields)), podman=podman, **settings)
    assert json.loads(failure_of(result)[1]) == ["local", None, memory]


def test_a_bad_field_fails_the_first_step_by_name():
    step, message = failure_of(launch(with_prefix("vision", podman=PodmanResource(memory="lots"))))
    assert step == "vision__dataset"
    assert "The podman resource: Bad setting memory='lots'" in message


def test_any_object_with_run_will_do_and_cannot_flood_the_log():
    class Chatty:
        def run(self, request):
            for _ in range(2 * MAX_LINES):
                request.emit(Log(text="a chatty library"))
            raise TrainingError("The cluster is down.")

    instance = dg.DagsterInstance.ephemeral()
    result = launch(with_prefix("vision", podman=Chatty()), instance, runner="local")
    assert failure_of(result) == ("vision__training_run", "The cluster is down.")
    said = [entry.user_message for entry in instance.all_logs(result.run_id)]
    assert said.count("a chatty library") == MAX_LINES


@pytest.mark.podman
def test_every_container_goes_through_the_manuals_subclass(monkeypatch):
    (example,) = (e for e in manual.runnable("operating") if "RoomyExports" in e.text)
    exec(example.text, names := {})
    monkeypatch.setitem(BUILT_IN, "trm", replace(Trm, has_untuned=True))
    calls, limits = [], {}

    class Inspected(names["RoomyExports"]):
        def run(self, request):
            name = f"coach-{request.id[:12]}"
            calls.append(name)

            def emit(event):
                if isinstance(event, Started):
                    limit = run("podman", "inspect", "--format={{.HostConfig.Memory}}", name).stdout
                    limits[event.task, request.job.untuned] = int(limit) / GIB
                request.emit(event)

            result = super().run(replace(request, emit=emit))
            assert not containers(name)
            return result

    podman = Inspected(runner="podman", device="cpu", memory="2g", export_memory="3g")
    result = launch(with_prefix("vision", podman=podman))
    assert (result.success, len(calls)) == (True, 3)
    assert limits == {("train", False): 2, ("export", False): 3, ("export", True): 3}
    observed = result.asset_observations_for_node("vision__training_run")
    assert {"live_loss", "live_exact_match"} <= {name for one in observed for name in one.metadata}


@pytest.mark.podman
def test_a_container_that_will_not_stop_is_removed_when_its_step_is_interrupted(monkeypatch):
    deaf = TrainerImage("deaf", Path(__file__).parent / "faulty")
    monkeypatch.setitem(BUILT_IN, "trm", replace(Trm, image=deaf))
    monkeypatch.setattr(process, "STOP_SECONDS", 0.1)
    seen = []

    class Terminated(PodmanResource):
        def run(self, request):
            def emit(event):
                if event.type == "deaf":
                    seen.extend(containers(f"coach-{request.id[:12]}"))
                    raise dg.DagsterExecutionInterruptedError

            return super().run(replace(request, emit=emit))

    assert not launch(with_prefix("vision", podman=Terminated(runner="podman"))).success
    (container,) = seen
    assert run("podman", "container", "exists", container).returncode == 1
