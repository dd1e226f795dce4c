"""Every escape and false reject, as the report shows them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from coach_pipeline.contract.labels import Sample, Split
from coach_pipeline.reporting.galleries import MAX_PICTURES, ShownPart, draw_cards
from coach_pipeline.reporting.page import Gallery
from coach_pipeline.tasks.labelled_parts import LabelledParts, Verdicts
from coach_runtime.verdicts.operating_point import OperatingPoint, decide

_NOTES = {
    "escapes": "These faulty parts got `ok`. Any yellow box is a labelled defect.",
    "false_rejects": "These good parts did not get `ok`. If one is faulty after all, relabel it.",
}


@dataclass(frozen=True)
class JudgedSplit:
    name: str
    split: Split
    parts: LabelledParts
    verdicts: Verdicts

    def kind_of(self, sample: Sample) -> str:
        """Return the classes that the part is labelled with."""
        return ", ".join(dict.fromkeys(self.split.classes[a.label] for a in sample.annotations))

    def rows(self, is_faulty: bool, is_rejected: bool) -> list[int]:
        verdicts = self.verdicts
        is_wanted = (verdicts.is_faulty == is_faulty) & (verdicts.is_rejected == is_rejected)
        return list(is_wanted.nonzero()[0].tolist())

    def show(self, row: int, point: OperatingPoint) -> ShownPart:
        sample = self.parts.samples[row]
        result = decide(self.parts.predictions[row], point)
        kind = self.kind_of(sample) or "good"
        claim = f"Labelled {kind}, in {self.name}, and judged {result.verdict}. {result.reason}"
        return ShownPart(sample, claim, result)


def wrong_galleries(splits: Sequence[JudgedSplit], point: OperatingPoint) -> Iterator[Gallery]:
    """Yield the escapes, then the false rejects, unless there is no part that could be one."""
    for name, note in _NOTES.items():
        if not any(one.verdicts.mistakes()[name].parts for one in splits):
            continue
        is_faulty = name == "escapes"
        rows = [(one, row) for one in splits[::-1] for row in one.rows(is_faulty, not is_faulty)]
        shown = [one.show(row, point) for one, row in rows]
        if len(splits) > 1:
            note += f" Those of test come before those of {splits[0].name}."
        if len(shown) > MAX_PICTURES:
            note += f" All are named, and the first {MAX_PICTURES:,} have pictures."
        title = f"Every {name.replace('_', ' ').removesuffix('s')} ({len(shown):,})"
        yield Gallery(title, note, draw_cards(shown), name)


def most_missed_kind(splits: Sequence[JudgedSplit]) -> str | None:
    """Return the kind of defect with the most escapes, where there are several kinds."""

    def kinds(is_rejected: bool) -> Counter[str]:
        return Counter(
            one.kind_of(one.parts.samples[row])
            for one in splits
            for row in one.rows(True, is_rejected)
        )

    missed = kinds(is_rejected=False)
    has_several = len(missed + kinds(is_rejected=True)) > 1
    return missed.most_common(1)[0][0] if missed and has_several else None
