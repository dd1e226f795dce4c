"""Runs a model over images, for what drift compares: each frame's measures, and its score."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from coach_pipeline.contract.errors import InputError
from coach_pipeline.contract.hashes import json_sha256
from coach_pipeline.runtime.image_model import ImageModel, Opener
from coach_pipeline.runtime.prefetch import prefetched
from coach_pipeline.verdicts.frames import Frame, measure
from coach_pipeline.verdicts.operating_point import score_of
from coach_pipeline.verdicts.profile import Measured, Profile
from coach_pipeline.vision.detections import EMBEDDING

MAX_TRAIN, MAX_HELD_OUT = 400, 150  # The images in a profile.
_MAX_JUDGED_FOR_SCORES = 40  # By a model without embeddings. Those are the slow ones.
T = TypeVar("T")


def measure_all(model: ImageModel, openers: Iterable[Opener]) -> Iterator[Measured | InputError]:
    """Yield them in order. The model scores every image that can be read, however dark or blank."""
    session = model.sessions.get(model.sessions.batch_calls)

    def one(opener: Opener) -> Measured | InputError:
        try:
            image = opener()
        except InputError as error:
            return error
        prediction = model._predict(session, image)
        assert prediction.frame
        return Measured(prediction.frame, score_of(prediction, model.operating_point))

    return prefetched(one, openers, 4, session.calls)


def frames_of(model: ImageModel, openers: Iterable[Opener]) -> list[Frame]:
    """Measure the images, and run the model only if it gives the embedding."""
    if model.sessions.get().has_output(EMBEDDING):
        return [one.frame for one in _whole(measure_all(model, openers))]
    return list(prefetched(lambda opener: measure(opener()), openers, 2))


def scoring_key(model: ImageModel) -> str:
    """Scores can be compared only while this stays the same."""
    own = model.sessions.folder.manifest.fields
    return json_sha256([own.get("thresholds"), own.get("rules")])


def make_profile(model: ImageModel, train: Sequence[Opener], held_out: Sequence[Opener]) -> Profile:
    """Measure an even spread of each. Scores are taken from the held-out images alone."""
    held_out = spread(held_out, MAX_HELD_OUT)
    has_embeddings = model.sessions.get().has_output(EMBEDDING)
    scored = held_out if has_embeddings else spread(held_out, _MAX_JUDGED_FOR_SCORES)
    theirs = _whole(measure_all(model, scored))
    theirs += map(Measured, frames_of(model, [one for one in held_out if one not in scored]))
    ours = [Measured(frame) for frame in frames_of(model, spread(train, MAX_TRAIN))]
    return Profile.of(ours, theirs, scoring_key(model))


def spread(items: Sequence[T], most: int) -> list[T]:
    count = min(len(items), most)
    return [items[n * len(items) // count] for n in range(count)]


def _whole(results: Iterable[Measured | InputError]) -> list[Measured]:
    measured = []
    for result in results:
        if isinstance(result, InputError):
            raise result
        measured.append(result)
    return measured
