"""The parameters of `anomaly` and `classifier`, which are fitted to frozen patch features."""

from pydantic import Field

from coach_pipeline.contract.params import BaseParams
from coach_pipeline.contract.recipes.detector import IMAGE_SIZE, Precisions


class PatchParams(BaseParams):
    image_size: int = Field(default=350, ge=56, le=1400, description=IMAGE_SIZE)
    precisions: Precisions = None
