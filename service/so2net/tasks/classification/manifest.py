"""A classifier's manifest."""

from pydantic import Field, NonNegativeInt, field_validator

from so2net.bundle.manifest import Manifest
from so2net.preprocessing.settings import Normalization

# Format 1 did not declare its graphs, as every bundle had these.
FORMAT_1_GRAPHS = {
    name + suffix: outputs
    for name, outputs in {
        "classify": ["probabilities", "poses"],
        "rotate": ["rotated"],
        "rotate_learned": ["rotated"],
    }.items()
    for suffix in ("", "_coupled")
}


class ClassificationManifest(Manifest):
    labels: list[str] = Field(min_length=2)
    size: int = Field(gt=0, multiple_of=2)
    """The height and width of the classifier's input. The `_coupled` graphs take half of it."""
    graphs: dict[str, list[str]] = FORMAT_1_GRAPHS
    """Only `classify` is required."""
    upright: bool = True
    """Whether the classes have an upright orientation from which angles can be measured."""
    doubts: bool = False
    """Whether the network has a reject class, whose probability it spreads evenly over the labels."""
    twins: tuple[NonNegativeInt, NonNegativeInt] | None = None
    """The indices of a 180° class pair, such as 6 and 9."""
    normalization: Normalization
    migrated: bool = False
    """Whether it was trained in format 1. Its graphs then cannot be rebuilt from its weights."""

    @field_validator("graphs")
    @classmethod
    def _check_graphs(cls, graphs: dict[str, list[str]]) -> dict[str, list[str]]:
        if "classify" not in graphs or not graphs.keys() <= FORMAT_1_GRAPHS.keys():
            raise ValueError(f"it needs classify, and may have only {', '.join(FORMAT_1_GRAPHS)}")
        return graphs


MANIFEST_TYPE = ClassificationManifest
