"""The recipe schema: every setting that determines the result of a training run."""

import tomllib
from pathlib import Path
from typing import Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from so2net.errors import So2netError, format_validation_error
from so2net.preprocessing.settings import Normalization

SHIPPED_RECIPES = Path(__file__).parent / "recipes"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Data(Section):
    name: Literal["mnist", "fashion-mnist"]
    validation: PositiveInt = 5000
    """The number of images from the end of the training set that are held out for calibration."""
    restyled: NonNegativeInt = 0
    """The number of training images to render again with other stroke widths and resolutions."""
    synthetic: NonNegativeInt = 0
    """The number of digits to render from stroke templates, including regional forms."""
    printed: NonNegativeInt = 0
    """The number of printed digits, sharp and blurred."""
    outliers: NonNegativeInt = 0
    """The number of noise and scribble images, which have no class."""


class ColorJitter(Section):
    """Standard deviations of brightness and of hue."""

    figure: tuple[NonNegativeFloat, NonNegativeFloat]
    background: tuple[NonNegativeFloat, NonNegativeFloat]


class Augmentation(Section):
    """Standard deviations. `shift` and `elastic` are in pixels."""

    scale: NonNegativeFloat = 0
    shear: NonNegativeFloat = 0
    shift: NonNegativeFloat = 0
    shifted: NonNegativeFloat = 0.3
    """The fraction of images that are shifted."""
    elastic: NonNegativeFloat = 0
    stroke: NonNegativeFloat = 0
    keep_centre: bool = False
    """Keep the center of mass where the rotation alone would put it. For objects on a black background."""
    centred: float = Field(0, ge=0, le=1)
    """With `keep_centre`: the fraction of images that are centered exactly, as preprocessing centers a drawing."""
    tints: ColorJitter | None = None
    contrast: NonNegativeFloat = 0
    interpolations: list[Literal["nearest", "bilinear", "bicubic"]] = Field(["bilinear", "bicubic"], min_length=1)
    """Each rotates an equal fraction of a batch. With only one, the network can overfit to its blur."""
    mirror: bool = False
    halved: float = Field(0, ge=0, le=1)
    """The fraction of images that are downsampled by 2, and upsampled again by the coupling map."""
    untouched: NonNegativeFloat = 0.1
    """The fraction of images that are neither rotated nor distorted."""

    @model_validator(mode="after")
    def _check_centering(self) -> Self:
        if self.centred and not self.keep_centre:
            raise ValueError("centred needs keep_centre = true")
        return self


class Schedule(Section):
    steps: PositiveInt
    batch: PositiveInt = 128
    learning_rate: PositiveFloat
    weight_decay: NonNegativeFloat = 0
    muon_rate: NonNegativeFloat = 0
    """If positive, Muon optimizes the field convolutions at this learning rate, and AdamW the other parameters."""


class Bases(Schedule):
    multiplicities: list[PositiveInt]
    """The number of basis vectors of each type, from type 0."""
    products: PositiveInt = 16
    samples: PositiveInt = 20000
    orthonormality: PositiveFloat = 1
    """The weight of the regularizer, the paper's λ."""
    start: Literal["closed-form", "random"] = "closed-form"
    disc: bool = False
    """For non-black backgrounds: restrict the bases to the inscribed disc, which is visible at every angle."""


class LiftConfig(Section):
    fields: PositiveInt
    size: int = Field(4, ge=3, le=10)
    stride: PositiveInt = 2

    @model_validator(mode="after")
    def _check_symmetry(self) -> Self:
        if (self.size - self.stride) % 2 or self.size < self.stride:
            raise ValueError("size and stride must be both even or both odd, and size no less than stride")
        return self


class Stage(Section):
    """A sequence of layers, each with a 3×3 convolution, a normalization and the tensor product."""

    fields: PositiveInt
    layers: PositiveInt = 1
    pool: bool = True
    """Whether the stage starts by halving the resolution."""


class Fields(Section):
    """A stack of field layers, which replaces the projection onto the learned basis."""

    angles: int = Field(8, gt=0, multiple_of=4)
    disc: bool = False
    """For non-black backgrounds: mask the input to the inscribed disc, which is visible at every angle."""
    wrap: bool = False
    """Circular padding. With a lift of stride 1 and no `positions`, the network is invariant to circular shifts."""
    contrast_by_channel: bool = False
    """Normalize each channel's contrast separately, for measurements in which one channel may be far dimmer."""
    lift: LiftConfig
    stages: list[Stage] = Field(min_length=1)
    positions: NonNegativeInt = 0
    """The number of position filters per field. With 0, the encoder ends with the mean over positions."""
    peaks: bool = False
    """End with the average of the mean and the maximum over positions."""


class ClassifierConfig(Schedule):
    centring: bool = False
    """The graph first translates the center of mass to the image center. For objects on a black background."""
    doubts: bool = False
    """Add a reject class for outliers, from which the status `unfamiliar` is derived."""
    handed: bool = False
    """With `augmentation.mirror`: mirrored images train a chirality head, so mirroring may change the class."""
    fields: Fields | None = None
    channels: PositiveInt = 32
    products: PositiveInt = 64
    blocks: NonNegativeInt = 0
    """The number of tensor blocks, with `channels` and `products`. With 0, the head directly follows the encoder."""
    wrong_sizes: float = Field(0.1, ge=0, le=1)
    """The fraction of images given another image's size, so that a clear shape can override a wrong magnification."""
    label_smoothing: NonNegativeFloat = 0.02
    angle_weight: NonNegativeFloat = 0.3
    balance: float = Field(0, ge=0, le=1)
    """Oversampling: 0 samples all images equally often, and 1 all classes."""

    @model_validator(mode="before")
    @classmethod
    def _reject_removed_keys(cls, values: object) -> object:
        if isinstance(values, dict) and (values.get("patches") or values.get("regions")):
            raise ValueError("patches and regions are now stages of classifier.fields. CHANGELOG.md shows how")
        return values


class Recipe(Section):
    name: str
    description: str
    seed: int = 0
    data: Data | None = None
    """None for a custom data set."""
    upright: bool = True
    twins: tuple[NonNegativeInt, NonNegativeInt] | None = None
    """The indices of a 180° class pair, such as 6 and 9."""
    normalization: Normalization = Normalization()
    augmentation: Augmentation | None = None
    bases: Bases | None = None
    """Without bases there is no coupled route, and images are rotated by interpolation."""
    classifier: ClassifierConfig
    finishing: Schedule | None = None
    """Fine-tuning steps for the classifier, with rotation but no distortion."""

    @model_validator(mode="after")
    def _check_bases(self) -> Self:
        if not self.bases and (not self.classifier.fields or (self.augmentation and self.augmentation.halved)):
            raise ValueError("bases are needed, unless there are classifier.fields and no augmentation.halved")
        return self

    def to_finishing_recipe(self) -> Self | None:
        """The recipe for the `finishing` steps, if there are any."""
        if self.finishing is None:
            return None
        undistorted = dict.fromkeys(("scale", "shear", "shift", "elastic", "stroke"), 0)
        augmentation = self.augmentation and self.augmentation.model_copy(update=undistorted)
        classifier = self.classifier.model_copy(update=self.finishing.model_dump())
        return self.model_copy(update={"augmentation": augmentation, "classifier": classifier})

    @property
    def padding_mode(self) -> Literal["zeros", "border", "reflection", "corners"]:
        """How to fill the pixels that a rotation or shift moves in from outside the image."""
        if self.normalization.kind == "frame":
            return "corners" if self.classifier.fields and not self.classifier.fields.disc else "reflection"
        return "border" if self.normalization.kind == "centered" or (self.bases and self.bases.disc) else "zeros"


def read_recipe(name_or_path: str) -> Recipe:
    """Read a TOML file, or a shipped recipe by name."""
    shipped = {path.stem: path for path in sorted(SHIPPED_RECIPES.glob("*.toml"))}
    path = shipped.get(name_or_path, Path(name_or_path))
    if not path.is_file():
        raise So2netError(f"There is no recipe {name_or_path}. Give a TOML file, or one of: {', '.join(shipped)}.")
    try:
        return Recipe.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        raise So2netError(f"{path}: {format_validation_error(error)}") from error
    except ValueError as error:
        raise So2netError(f"{path} is not TOML: {error}.") from error
