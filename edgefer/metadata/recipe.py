"""TOML recipes, which specify how a model is trained and exported. Field names are the recipe's keys."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Dict, List, Literal, Optional, Tuple, Union

import msgspec

from edgefer.errors import InputError
from edgefer.metadata.manifest import Precision
from edgefer.utils.serialization import StrictStruct

MAX_POOL_SIZE = 16_000_000
RECIPE_SUFFIX = ".toml"
SOURCE_DIRECTORY = Path("export")  # The bundled recipes' directory in a checkout.
PACKAGE_DIRECTORY = Path(__file__).parents[1]
# By table: the American spellings of keys.
KEY_ALIASES = {"training": {"optimizer": "optimiser"}, "description": {"color": "colour"}}


def check_minimum(config: StrictStruct, key: str, minimum: int) -> None:
    """Raise `ValueError` if the field `key` of `config` is below `minimum`."""
    value = getattr(config, key)
    if not value >= minimum:  # Also true for NaN.
        raise ValueError(f"{key} must be at least {minimum}, got {value}")


def check_range(config: StrictStruct, key: str, minimum: int, maximum: int) -> None:
    """Raise `ValueError` if the field `key` of `config` is not from `minimum` to `maximum`."""
    value = getattr(config, key)
    if not minimum <= value <= maximum:
        raise ValueError(f"{key} must be from {minimum} to {maximum}, got {value}")


class Schedule(StrictStruct, frozen=True):
    """The [training] table: the optimizer and its step count."""

    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    seed: int = 0
    save_every: int = 1000
    bfloat16: Optional[bool] = None  # None enables it if the device has bfloat16 instructions.
    optimiser: Literal["muon", "adamw", "sgd"] = "muon"
    sam_radius: float = 0.0
    patience: int = 0
    layer_decay: float = 1.0
    compile: bool = False

    def __post_init__(self) -> None:
        check_minimum(self, "steps", 1)
        check_minimum(self, "save_every", 1)
        check_minimum(self, "batch_size", 2)
        for key in ("seed", "weight_decay", "sam_radius", "patience"):
            check_minimum(self, key, 0)
        if not self.learning_rate > 0:
            raise ValueError(f"learning_rate must be above 0, got {self.learning_rate}")
        if not 0 < self.layer_decay <= 1:
            raise ValueError(f"layer_decay must be above 0 and at most 1, got {self.layer_decay}")


class ClassifierConfig(StrictStruct, frozen=True):
    """The [classes] table: a classifier's labels, initial weights, teachers and validation fold."""

    labels: Tuple[str, ...] = ()  # Empty selects the labels in the data.
    start_from: Optional[str] = None
    teacher: Union[str, Tuple[str, ...]] = ()
    teacher_share: float = 0.5
    teach_each_step: bool = False
    pool: Optional[str] = None  # A file of augmented faces that the teachers labelled; written if it is missing.
    pool_size: int = 1_000_000
    balance: float = 0.0
    alpha: float = 0.5
    prior_correction: float = 0.0
    folds: int = 5
    fold: int = 0

    def __post_init__(self) -> None:
        for key in ("teacher_share", "balance", "alpha", "prior_correction"):
            check_range(self, key, 0, 1)
        check_minimum(self, "folds", 2)
        check_range(self, "fold", 0, self.folds - 1)
        check_range(self, "pool_size", 1, MAX_POOL_SIZE)
        if self.pool and (self.teach_each_step or not self.teacher_names):
            raise ValueError("pool requires a teacher, and excludes teach_each_step")
        if len({label.strip().casefold() for label in self.labels} - {""}) < len(self.labels):
            raise ValueError(f"labels must be distinct and not empty, got {list(self.labels)}")

    @property
    def teacher_names(self) -> List[str]:
        """The non-empty entries of `teacher`."""
        names = [self.teacher] if isinstance(self.teacher, str) else self.teacher
        return [name for name in names if name]


class ArchitectureConfig(StrictStruct, frozen=True):
    """The [design] table: how the model is constructed."""

    without: Tuple[str, ...] = ()  # Ablations.
    pretrained: bool = False
    side: Optional[int] = None  # Overrides the input's width and height.
    backbones: Dict[str, str] = msgspec.field(default_factory=dict)  # State dict paths, by submodule name.


class ModelDescription(StrictStruct, frozen=True):
    """The [description] table: the labels and preprocessing of an external model."""

    labels: Optional[Tuple[str, ...]] = None
    size: Optional[Tuple[int, int]] = None
    colour: Optional[Literal["grey", "rgb", "bgr"]] = None
    mean: Optional[Tuple[float, ...]] = None
    std: Optional[Tuple[float, ...]] = None
    scores: Optional[Literal["logits", "probabilities"]] = None
    crop_scale: Optional[float] = None


class ExportSettings(StrictStruct, frozen=True):
    """The [export] table: defaults for the flags of `edgefer export`."""

    weights: Optional[str] = None
    precision: Optional[Precision] = None
    calibration: Optional[str] = None
    dla: Optional[int] = None
    min_tpu_share: Optional[float] = None


class Recipe(StrictStruct, frozen=True):
    """The content of a recipe file. To train, `model` is an architecture's name."""

    model: str
    training: Optional[Schedule] = None
    design: ArchitectureConfig = ArchitectureConfig()
    classes: ClassifierConfig = ClassifierConfig()
    description: ModelDescription = ModelDescription()
    export: ExportSettings = ExportSettings()


def normalize_spellings(content: Dict[str, Any]) -> None:
    """Replace American spellings in the decoded TOML `content`. Raise `ValueError` if a key has both spellings."""
    for table_name, aliases in KEY_ALIASES.items():
        table = content.get(table_name)
        if not isinstance(table, dict):
            continue
        for alias, key in aliases.items():
            if alias in table and key in table:
                raise ValueError(f"[{table_name}] has both {alias} and {key}")
            if alias in table:
                table[key] = table.pop(alias)
        if table.get("colour") == "gray":
            table["colour"] = "grey"


def load_recipe(path: Path) -> Recipe:
    """Read and validate the recipe at `path`. Raise `InputError` if it is unreadable or invalid."""
    try:
        content = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
        normalize_spellings(content)
        return msgspec.convert(content, Recipe)
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}. Check the path.") from None
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a valid recipe: {error}. See docs/training.md for its keys.") from None


@dataclass(frozen=True)
class RecipeFile:
    """The location of a user's or a bundled recipe."""

    path: Path
    is_bundled: bool = False

    @property
    def name(self) -> str:
        """The name of the model that the recipe trains, and of its checkpoint."""
        return self.path.stem

    @property
    def editable_location(self) -> str:
        """The file that an error message asks the user to edit."""
        return f"a copy of {self.path}" if self.is_bundled else str(self.path)

    def load(self) -> Recipe:
        """Return the recipe's content. Raise `InputError` if it is unreadable or invalid."""
        return load_recipe(self.path)

    def resolve_path(self, path: str) -> Path:
        """Resolve a `path` in the recipe from its directory. A bundled recipe's is ./export, which need not exist."""
        if self.is_bundled:
            return Path(os.path.normpath(SOURCE_DIRECTORY / path))
        return self.path.parent / path


def list_bundled_recipes() -> Dict[str, Path]:
    """Return the path of each bundled recipe, by name."""
    directory = PACKAGE_DIRECTORY / "recipes"  # setup.py copies them there.
    if not directory.is_dir():
        directory = PACKAGE_DIRECTORY.parent / SOURCE_DIRECTORY  # An editable installation.
    return {path.stem: path for path in sorted(directory.glob(f"*{RECIPE_SUFFIX}"))}


def find_recipe(name: Union[str, Path]) -> RecipeFile:
    """Return the file `name` or `name`.toml; else the bundled recipe given as NAME, NAME.toml or export/NAME.toml.

    Raise `InputError` if there is none.
    """
    specified = Path(name)
    path = specified if specified.suffix.lower() == RECIPE_SUFFIX else Path(f"{specified}{RECIPE_SUFFIX}")
    for candidate in (specified, path):
        if os.path.exists(candidate) and not os.path.isdir(candidate):  # A pipe is valid too.
            return RecipeFile(candidate)
    bundled = list_bundled_recipes()
    if path.parent in (Path(), SOURCE_DIRECTORY) and path.stem in bundled:
        return RecipeFile(bundled[path.stem], is_bundled=True)
    raise InputError(f"There is no recipe '{name}'. Specify a TOML file, or one of {', '.join(bundled)}.")
