"""A detector's frames are measured once for each graph and split."""

from coach_pipeline.home.layout import Home
from coach_pipeline.stages.project import Project
from coach_pipeline.stages.promotion import promote
from coach_pipeline.tasks.labelled_parts import measure_frames
from coach_runtime.models import drift
from coach_runtime.models.detector import DetectorModel
from tests.stored import COMPACT, unpack


def test_a_new_goal_runs_the_model_over_no_image_again(home, monkeypatch):
    def promote_with(goal):
        project = Project(Home(home), "spots", {"goal": goal})
        active = project.activate(project.find_run())
        assert promote(active, project.registry, force=True).promoted
        return active

    (run,) = unpack(COMPACT, home).all_runs("spots")
    # The sample lists its images where it was made.
    Project(Home(home), "spots", {}).dataset.write(run.folder / "dataset.json")
    run.job().model_copy(update={"dataset_sha256": None}).write(run.folder / "job.json")
    first = promote_with("f1")
    measured = measure_frames(first.own_model(), first.splits["valid"])

    monkeypatch.delattr(drift, "frames_of")
    monkeypatch.delattr(DetectorModel, "detect")
    second = promote_with("escapes <= 1%")
    kept = second.frames_of(second.own_model(), second.splits["valid"])
    assert [frame.as_json() for frame in kept] == [frame.as_json() for frame in measured]
