"""The registry of architectures. To add one, write a module in edgefer/models/ and add an entry to `ARCHITECTURES`.

Nothing here imports PyTorch. A test compares each entry's `cost` with the constructed model.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from edgefer.errors import InputError
from edgefer.metadata.manifest import FER_FRAMING, OCCLUSION_OUTPUTS, Framing, ModelSpec, Preprocessing, Task

INPUT_SIZES = range(64, 513, 32)


class Cost(NamedTuple):
    """The parameter count, and the multiply-accumulates for one input. None where a paper gives no figure."""

    parameters: int | None
    macs: int | None


@dataclass(frozen=True)
class Architecture:
    """A trainable network. Checkpoints store only its name, so a released entry's layers never change."""

    constructor: str  # "MODULE:CALLABLE" in edgefer.models, imported on use. It takes a `ModelConfig`.
    input: Preprocessing
    cost: Cost  # A classifier's is for eight labels.
    published_cost: Cost = Cost(parameters=None, macs=None)  # noqa: RUF009  # It is immutable.
    ablations: tuple[str, ...] = ()  # The mechanisms that a recipe's `without` can disable.
    is_resizable: bool = False  # Whether the input may have any of `INPUT_SIZES`.
    task: Task = "classify"
    named_outputs: tuple[str, ...] = ()  # A face network's. A classifier's depend on its training data.

    def get_input(self, size: int | None) -> Preprocessing:
        """Return `input`, with `size` as its width and height if specified. Raise `InputError` if unsupported."""
        if size is None:
            return self.input
        if not self.is_resizable:
            raise InputError(f"This model's input size is fixed, got side = {size}. Remove side from the recipe.")
        if size not in INPUT_SIZES:
            raise InputError(
                f"side must be a multiple of {INPUT_SIZES.step} from {INPUT_SIZES[0]} to {INPUT_SIZES[-1]}, got {size}."
            )
        return replace(self.input, width=size, height=size)


LUMA = Preprocessing(width=48, height=48, colour="grey", stretch=True, mean=(0.5,), std=(0.5,), framing=FER_FRAMING)
IMAGENET = Preprocessing(
    width=224,
    height=224,
    colour="rgb",
    stretch=False,
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    framing=FER_FRAMING,
)
SIGNED_RGB = replace(IMAGENET, mean=(0.5,) * 3, std=(0.5,) * 3)
SCENE = replace(LUMA, width=320, height=192, framing=None)
TRIVIT_ABLATIONS = ("mobilenet", "vit", "texture", "cross-attention")

ARCHITECTURES = {
    # Classifiers for edge devices.
    "pico": Architecture("compact:build_pico", LUMA, Cost(parameters=294_920, macs=8_222_144)),
    "femto": Architecture("compact:build_femto", LUMA, Cost(parameters=441_640, macs=8_418_560)),
    "nano": Architecture("nano:Nano", LUMA, Cost(parameters=851_528, macs=58_688_512)),
    "trivit": Architecture(
        "trivit:build_edge_trivit",
        replace(LUMA, texture="square", memory=2),
        Cost(parameters=620_568, macs=35_170_560),
        ablations=TRIVIT_ABLATIONS,
    ),
    # Published classifiers.
    "trivit-paper": Architecture(
        "trivit:build_paper_trivit",
        replace(IMAGENET, texture="square", memory=1),
        Cost(parameters=34_041_512, macs=2_630_548_992),
        published_cost=Cost(parameters=32_000_000, macs=2_890_000_000),  # The paper gives 128 MB, read as float32.
        ablations=TRIVIT_ABLATIONS,
        is_resizable=True,
    ),
    "litefer": Architecture(
        "litefer:LiteFer",
        IMAGENET,
        Cost(parameters=964_905, macs=247_353_504),
        published_cost=Cost(parameters=980_000, macs=218_000_000),
        ablations=("gam", "ats", "cb"),
        is_resizable=True,
    ),
    "tricaffnet": Architecture(
        "tricaffnet:TriCaffNet",
        replace(SIGNED_RGB, texture="circular"),
        Cost(parameters=32_121_208, macs=6_597_621_760),
        published_cost=Cost(parameters=32_800_000, macs=6_700_000_000),
        ablations=("landmarks", "texture", "cross-attention"),
        is_resizable=True,
    ),
    "vitfer": Architecture(
        "timm_classifier:build_vitfer",
        SIGNED_RGB,
        Cost(parameters=85_804_808, macs=17_563_066_368),
        published_cost=Cost(parameters=86_500_000, macs=17_500_000_000),
        is_resizable=True,
    ),
    "resnet18": Architecture(
        "timm_classifier:build_resnet18",
        IMAGENET,
        Cost(parameters=11_180_616, macs=1_813_565_440),
        published_cost=Cost(parameters=11_700_000, macs=1_800_000_000),
        is_resizable=True,
    ),
    "pca-cnn": Architecture(
        "rers_fog:PcaCnn",
        replace(LUMA, width=100, height=100),
        Cost(parameters=2_748_457, macs=4_539_392),
        ablations=("attention",),
    ),
    "yolov8-sa": Architecture(
        "rers_fog:YoloSelfAttention",
        SIGNED_RGB,
        Cost(parameters=1_356_953, macs=355_273_216),
        ablations=("attention",),
        is_resizable=True,
    ),
    # Teachers for distillation.
    "dinov2-base": Architecture(
        "timm_classifier:build_dinov2_base",
        replace(LUMA, width=112, height=112),
        Cost(parameters=85_282_568, macs=5_608_267_776),
    ),
    "convnext-tiny": Architecture(
        "timm_classifier:build_convnext_tiny",
        replace(LUMA, width=128, height=128),
        Cost(parameters=27_823_208, macs=1_451_476_992),
        is_resizable=True,
    ),
    # Face networks.
    "facefinder": Architecture("detectors:build_finder", SCENE, Cost(parameters=416_220, macs=85_324_800), task="find"),
    "facefollower": Architecture(
        "detectors:build_follower",
        replace(LUMA, framing=Framing(scale=1.7, shift=0.0)),
        Cost(parameters=275_055, macs=6_066_048),
        task="follow",
    ),
    "facefinder-lite": Architecture(
        "detectors:build_lite_finder", SCENE, Cost(parameters=154_524, macs=23_232_000), task="find"
    ),
    "facefollower-lite": Architecture(
        "detectors:build_lite_follower",
        replace(LUMA, width=32, height=32, framing=Framing(scale=1.55, shift=0.0), centre_stretch=True),
        Cost(parameters=142_257, macs=1_720_448),
        task="follow",
        named_outputs=OCCLUSION_OUTPUTS,
    ),
    "facechecker": Architecture(
        "detectors:build_follower",
        replace(LUMA, framing=Framing(scale=1.45, shift=0.0), centre_stretch=True),
        Cost(parameters=275_313, macs=6_066_304),
        task="follow",
        named_outputs=OCCLUSION_OUTPUTS,
    ),
}
CLASSIFIERS = {name: architecture for name, architecture in ARCHITECTURES.items() if architecture.task == "classify"}


def get_architecture(name: str, without: tuple[str, ...] = ()) -> Architecture:
    """Return the entry for `name`. Raise `InputError` if there is none, or if `without` has an unknown ablation."""
    if name not in ARCHITECTURES:
        raise InputError(f"There is no architecture '{name}'. Choose from {', '.join(ARCHITECTURES)}.")
    architecture = ARCHITECTURES[name]
    if unknown := set(without) - set(architecture.ablations):
        supported = ", ".join(architecture.ablations) or "none"
        raise InputError(f"without has '{min(unknown)}', which {name} lacks. Its ablations are: {supported}.")
    return architecture


def build_face_network_spec(name: str) -> ModelSpec:
    """Return the spec of the finder, follower or checker architecture `name`."""
    architecture = ARCHITECTURES[name]
    return ModelSpec(
        name=name,
        task=architecture.task,
        input=architecture.input,
        labels=("face",),
        scores="logits",
        eyes_closed=False,
        named_outputs=architecture.named_outputs,
    )
