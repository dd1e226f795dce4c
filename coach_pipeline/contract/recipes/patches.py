"""The parameters of `anomaly` and `classifier`, which are fitted to frozen patch features."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from coach_pipeline.contract.params import BaseParams
from coach_pipeline.contract.recipes.detector import IMAGE_SIZE, Precisions
from coach_runtime.errors import SettingsError
from coach_runtime.models.patch_graph import WHOLE
from coach_runtime.verdicts.regions import require_box


class PatchParams(BaseParams):
    preset: Literal["fast", "balanced", "best"] = Field(
        default="balanced", description="`fast`, `balanced` or `best`: how large an input."
    )
    image_size: Annotated[int, Field(ge=56, le=1400)] | None = Field(
        default=None, description=IMAGE_SIZE
    )
    crop: list[int] | None = Field(
        default=None,
        description="Left, top, right and bottom of what to look at closely, in pixels. By "
        "default, the region in `rules`, or else where the parts lie.",
    )
    precisions: Precisions = None

    @field_validator("crop")
    @classmethod
    def _require_a_box(cls, corners: list[int] | None) -> list[int] | None:
        if corners is not None:
            require_box(corners)
        return corners

    def crop_in_shares(self, size_wh: tuple[int, int]) -> tuple[float, ...]:
        """Return the crop of an image of that size, in shares of its sides."""
        if self.crop is None:
            return WHOLE
        shares = [
            min(pixels / side, 1) for pixels, side in zip(self.crop, size_wh * 2, strict=True)
        ]
        if 1 in shares[:2]:
            raise SettingsError(
                f"The crop {self.crop} lies outside the images, of {size_wh[0]} x {size_wh[1]} "
                "pixels. Change `crop`, or the region in `rules`."
            )
        return tuple(shares)
