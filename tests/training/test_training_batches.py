"""A classifier's batches: device-side inputs, action unit targets, distillation and pools."""

from pathlib import Path

import numpy as np
import pytest

from edgefer.datasets.blendshapes import ACTION_UNITS, COLUMNS
from edgefer.datasets.fer2013 import load_fer2013
from edgefer.kernels import Image
from edgefer.kernels.texture import compute_hog_maps, compute_lbp_maps, open_sampler
from edgefer.metadata.architectures import CLASSIFIERS
from edgefer.vision.classifier import get_fer_crop_region
from support.helpers import read_json_lines
from support.sample_data import prepare_training, write_fer2013

pytestmark = pytest.mark.workstation

torch = pytest.importorskip("torch")

from edgefer.metadata.recipe import Schedule
from edgefer.models.checkpoint import load_classifier
from edgefer.training import texture
from edgefer.training.inputs import build_input, convert_images, score_crops, stack_crops
from edgefer.training.optimizer import Optimizer, get_learning_rate
from edgefer.training.sampling import FaceSampler, compute_balanced_weights
from edgefer.training.targets import Examples
from edgefer.training.trainer import Trainer, create_predictor
from support.capture_check import assert_capturable

CPU = torch.device("cpu")


def write_blendshapes(face_count):
    """Even rows, which have a horizontal band, have an open jaw and no other action unit."""
    lines = [",".join(["row", *COLUMNS])]
    for row in range(face_count):
        lines.append(",".join([str(row), *("0.9" if name == "jawopen" and row % 2 == 0 else "0" for name in COLUMNS)]))
    Path("fer2013blendshapes.csv").write_text("\n".join(lines))


def prepare_femto_training(name, **options):
    return prepare_training(name, "femto", learning_rate=5e-3, **options)


def predict_test_image(checkpoint_path):
    """Return the logits for an image with a vertical band and for its transpose, and the model's spec."""
    model, spec = load_classifier(Path(checkpoint_path))
    image = load_fer2013(Path())["publictest"].images[0]
    return score_crops(create_predictor(model), np.stack([image, image.T]), spec, CPU), spec


@pytest.mark.parametrize("seed", range(4))
def test_texture_maps_equal_the_runtime_kernels(seed):
    rng = np.random.default_rng(seed)
    luma = rng.integers(0, rng.choice([3, 256]), (2, *rng.integers(3, 40, 2)), np.uint8)
    tensor = torch.from_numpy(luma)[:, None].float()
    for circular in (False, True):
        np.testing.assert_array_equal(texture.compute_lbp(tensor, circular)[:, 0], compute_lbp_maps(luma, circular))
    np.testing.assert_allclose(texture.compute_hog(tensor)[:, 0], compute_hog_maps(luma), atol=1e-5)


@pytest.mark.parametrize("model", ["nano", "trivit", "resnet18", "dinov2-base"])
@pytest.mark.parametrize("is_color", [False, True])
def test_training_input_equals_runtime_input(portrait, model, is_color):
    spec = CLASSIFIERS[model].input
    crop = np.ascontiguousarray(portrait[80:128, 200:248] if is_color else portrait[80:128, 200:248, 1])
    expected = np.empty(spec.get_shape("NCHW")[1:], np.float32)
    image = Image.from_array(crop)
    open_sampler(spec, "NCHW").fill(expected, image, get_fer_crop_region(spec, image))
    (actual,) = build_input(convert_images(stack_crops([crop], spec) / 255, spec), spec).numpy()
    assert np.abs(actual - expected).mean() < 0.015


@pytest.mark.parametrize(
    ("model", "tables"),
    [
        ("pico", {"classes": {"teacher": "teacher/teacher.pt", "pool": "pool.pt", "pool_size": 40}}),
        ("trivit", {"classes": {"teacher": "teacher/teacher.pt", "teach_each_step": True, "balance": 0.5}}),
        *((model, {"design": {"side": 64}}) for model in ("litefer", "tricaffnet", "yolov8-sa")),
    ],
)
def test_training_step_is_capturable(edgefer, monkeypatch, model, tables):
    def check_capturable(trainer):
        assert_capturable(trainer.task, trainer.model, steps=(0, 99))
        return {"checked": 1}

    write_fer2013(Path(), 30)
    if "classes" in tables:
        edgefer.assert_success(*prepare_femto_training("teacher", steps=1))
    monkeypatch.setattr(Trainer, "fit", check_capturable)
    argv = prepare_training("mine", model, steps=100, batch_size=4, **tables)
    assert "checked" in edgefer.assert_success(*argv).stdout


def test_action_units_are_learned_distilled_through_a_pool_and_kept_by_fine_tuning(edgefer):
    write_fer2013(Path(), 120)
    write_blendshapes(120)
    edgefer.assert_success(*prepare_femto_training("teacher", steps=80))
    Path("fer2013blendshapes.csv").unlink()
    pool_options = {"teacher": "teacher/teacher.pt", "teacher_share": 1.0, "pool": "pool.pt", "pool_size": 300}
    edgefer.assert_success(*prepare_femto_training("student", classes=pool_options, steps=80))
    edgefer.assert_success(*prepare_femto_training("tuned", classes={"start_from": "student/student.pt"}, steps=10))
    for name in ("teacher", "student", "tuned"):
        logits, spec = predict_test_image(f"{name}/{name}.pt")
        assert spec.named_outputs == tuple(ACTION_UNITS)
        assert logits[:, :2].argmax(1).tolist() == [1, 0]
        closed_jaw, open_jaw = logits[:, spec.output_indices["AU26"]].sigmoid()
        assert closed_jaw < 0.3 < 0.6 < open_jaw
    assert read_json_lines("teacher/log.jsonl")[-1]["action_unit_error"] < 0.2

    modified_ns = Path("pool.pt").stat().st_mtime_ns
    edgefer.assert_success(*prepare_training("second", "pico", classes=pool_options))
    other_fold_argv = prepare_femto_training("third", classes={**pool_options, "fold": 1})
    assert "is not a pool of this data" in edgefer.assert_error(*other_fold_argv)
    assert Path("pool.pt").stat().st_mtime_ns == modified_ns


def test_run_without_action_units_resumes_without_them(edgefer):
    write_fer2013(Path(), 30)
    argv = prepare_femto_training("mine")
    edgefer.assert_success(*argv)
    write_blendshapes(30)
    edgefer.assert_success(*argv)
    assert predict_test_image("mine/mine.pt")[1].named_outputs == ()


@pytest.mark.parametrize("seed", range(3))
def test_sampler_draws_each_face_once_per_epoch_or_balances_classes(seed):
    soft_labels = torch.eye(2)[(torch.arange(400) < 40).long()]
    examples = Examples(torch.arange(400), soft_labels)

    def draw_epoch(weights):
        sampler = FaceSampler(examples, weights, batch_size=50, seed=seed, device=CPU)
        batches = []
        for batch_index in range(8, 16):
            sampler.load_batch(batch_index)
            batches.append(sampler.batch.images.clone())
        return torch.cat(batches)

    assert draw_epoch(None).sort().values.equal(examples.images)
    assert (draw_epoch(compute_balanced_weights(soft_labels, 1)) < 40).float().mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("layer_decay", [1.0, 0.5])
def test_optimizer_equals_pytorch_muon_at_each_layers_rate(layer_decay):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(3)))
    schedule = Schedule(
        steps=100, batch_size=2, learning_rate=0.1, weight_decay=0.3, bfloat16=True, layer_decay=layer_decay
    )
    expected = torch.nn.Parameter(model[1].weight.detach().clone())
    optimizer = Optimizer(model, schedule)
    reference = torch.optim.Muon([expected], weight_decay=0.3, adjust_lr_fn="match_rms_adamw")
    for step in range(3):
        optimizer.set_learning_rate(step)
        optimizer.step(lambda: model(torch.randn(16, 8)).square().mean())
        expected.grad = model[1].weight.grad
        reference.param_groups[0]["lr"] = get_learning_rate(schedule, step) * layer_decay**4
        reference.step()
    torch.testing.assert_close(model[1].weight, expected)
