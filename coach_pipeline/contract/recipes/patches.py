"""The parameters of `anomaly` and `classifier`, which are fitted to frozen patch features."""

from pydantic import Field

from coach_pipeline.contract.params import Params
from coach_pipeline.contract.recipes.detector import Precisions


class PatchParams(Params):
    image_size: int = Field(
        default=350,
        ge=56,
        le=1400,
        description="Images keep their shape, and get the area of this square.",
    )
    precisions: Precisions = None
