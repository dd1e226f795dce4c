"""What only a detector that takes text does."""

import json

import pytest

from coach_pipeline import ImagePrompt, InputError, OwlVit
from coach_runtime.models.backend import OnnxBackend
from tests.support.helpers import coach

PATCHES = 6 * 6


@pytest.fixture
def model(owlvit_run):
    return OwlVit.load(owlvit_run.folder, device="cpu", precision="fp32")


def test_prompts_are_encoded_once(owlvit_run, model, monkeypatch):
    cached, original = [], OnnxBackend.run

    def spy(self, inputs, on_device):
        cached.append(len(inputs["prompt_cache"]))
        # With a cache, the graph must not so much as look at the tokens.
        return original(self, {**inputs, "input_ids": inputs["input_ids"] + 10**6 * cached[-1]})

    monkeypatch.setattr(OnnxBackend, "run", spy)
    assert len(model.infer_batch(owlvit_run.images * 2)) == 16
    assert cached == [0, 2, 2, 2]


def test_every_prompt_is_scored_at_every_patch(owlvit_run, model):
    asked = ImagePrompt(owlvit_run.images[0], min_confidence=0, max_detections=10**12)
    assert len(model.infer(asked)) == 2 * PATCHES


def test_an_overlong_prompt_is_refused(owlvit_run, model):
    with pytest.raises(InputError, match=r"17 tokens.*limit is 16"):
        model.infer(ImagePrompt(owlvit_run.images[0], "x" * 15))


def test_free_text_gets_a_category_that_no_class_has(owlvit_run):
    options = ["--prompt=pit", "--prompt=dent", "--min-confidence=0", "--format=coco"]
    coco = json.loads(coach("predict", owlvit_run.folder, owlvit_run.images[0], *options).stdout)
    assert coco["categories"] == [{"id": 2, "name": "pit"}, {"id": 3, "name": "dent"}]
    assert len(coco["annotations"]) == 2 * PATCHES
