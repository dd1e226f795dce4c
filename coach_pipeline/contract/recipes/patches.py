"""The parameters of `anomaly` and `classifier`, which are fitted to frozen patch features."""

from typing import Any, Self

from pydantic import Field

from coach_pipeline.contract.params import BaseParams, without_loop_params
from coach_pipeline.contract.recipes.detector import IMAGE_SIZE, Precisions


class PatchParams(BaseParams):
    image_size: int = Field(
        default=350,
        ge=56,
        le=1400,
        description=IMAGE_SIZE,
    )
    precisions: Precisions = None

    @classmethod
    def of_job(cls, values: dict[str, Any]) -> Self:
        """Read a job's values. A stored job may hold the loop's, which were never used."""
        return cls.model_validate(without_loop_params(values))
