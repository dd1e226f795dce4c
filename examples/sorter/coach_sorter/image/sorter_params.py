"""Both halves import this file, so it uses nothing that the image lacks."""

from pydantic import Field

from coach_pipeline.contract.params import Params


class SorterParams(Params):
    width: int = Field(default=8, ge=1, description="Channels in the convolution.")
