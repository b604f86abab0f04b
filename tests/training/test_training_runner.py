"""Training runs: recipes, checkpoints, resumption and precision."""

from pathlib import Path

import pytest

from edgefer import Analyzer
from edgefer.datasets.fer2013 import load_fer2013
from edgefer.evaluation.evaluator import build_crop
from edgefer.training.config import TrainingConfig
from edgefer.vision.classifier import Classifier
from support.helpers import write_tree
from support.sample_data import prepare_training, write_fer2013

pytestmark = pytest.mark.workstation

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode

from edgefer.datasets.faces import load_faces
from edgefer.models.checkpoint import load_classifier
from edgefer.training import optimizer
from edgefer.training.inputs import score_crops
from edgefer.training.runner import train_models
from edgefer.training.splits import split_faces
from edgefer.training.trainer import create_predictor

GPU_MARKS = pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch detects no GPU")
parametrize_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU_MARKS)])


class DtypeRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.dtypes.update(argument.dtype for argument in args if isinstance(argument, torch.Tensor))
        return func(*args, **(kwargs or {}))


@parametrize_device
def test_trained_model_exports_and_classifies_test_faces(edgefer, device):
    write_fer2013(Path(), 120)
    edgefer.assert_success(*prepare_training("mine", steps=40, save_every=20), "--device", device)
    edgefer.assert_success("export", "mine/mine.pt", "--output", "mine.onnx", "--calibration", ".")
    image = load_fer2013(Path())["publictest"].images[0]
    with Analyzer("mine.onnx") as analyzer:
        assert analyzer.classify(image)["happy"] > 0.7
        assert analyzer.classify(image.T)["neutral"] > 0.7
        # `analyze` would report these bands as hidden eyes, so the classifier is read directly.
        classifier = Classifier(analyzer.networks[0])
        crops = [build_crop(pixels, classifier, is_fer_framed=True) for pixels in (image, image.T)]
        vertical_band, horizontal_band = classifier.score_crops(crops)
    eyes_index = classifier.spec.output_indices["eyes_closed"]
    assert vertical_band[eyes_index] < 0.5 < horizontal_band[eyes_index]


def test_library_call_reports_validation_loss_of_written_checkpoint():
    write_fer2013(Path(), 60)
    prepare_training("mine", "femto", steps=20)
    config = TrainingConfig(recipe="mine", data_paths=[Path()], output_directory=Path("run"), thread_count=1)
    (result,) = train_models(config)
    assert result.checkpoint_path == Path("run/mine.pt")
    model, spec = load_classifier(result.checkpoint_path)
    faces = load_faces(Path(), "training", spec.labels, spec.input, is_cropped=False)
    _, validation = split_faces(faces, fold_count=5, fold_index=0, seed=0)
    logits = score_crops(create_predictor(model), validation.images, spec, torch.device("cpu"))[:, :2]
    expected_loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(validation.ground_truth))
    assert result.scores["held_out_loss"] == pytest.approx(expected_loss.item(), rel=0.02)


@parametrize_device
def test_interrupted_run_resumes_to_identical_weights(edgefer, monkeypatch, device):
    write_fer2013(Path(), 60)
    complete_argv = [*prepare_training("complete", steps=6, save_every=3), "--device", device]
    resumed_argv = [*prepare_training("resumed", steps=6, save_every=3), "--device", device]
    edgefer.assert_success(*complete_argv)
    get_learning_rate = optimizer.get_learning_rate

    def interrupt_at_step_four(schedule, step):
        if step == 4:
            raise KeyboardInterrupt
        return get_learning_rate(schedule, step)

    with monkeypatch.context() as patch:
        patch.setattr(optimizer, "get_learning_rate", interrupt_at_step_four)
        assert edgefer(*resumed_argv).returncode == 130
    edgefer.assert_success(*resumed_argv)
    expected, actual = (torch.load(f"{name}/{name}.pt")["weights"] for name in ("complete", "resumed"))
    if device == "cpu":  # A GPU's reductions are not deterministic.
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    state = torch.load("complete/state.pt")
    del state["fingerprint"]
    torch.save(state, "complete/state.pt")
    assert "other settings or data" in edgefer.assert_error(*complete_argv)
    assert "other settings or data" in edgefer.assert_error(*prepare_training("resumed", steps=8, save_every=3))


def test_resuming_rejects_recipe_changes_other_than_prior_correction(edgefer):
    def prepare_trivit(**tables):
        return prepare_training("mine", "trivit", batch_size=4, **tables)

    write_fer2013(Path(), 60)
    edgefer.assert_success(*prepare_trivit())
    checkpoint_content = Path("mine/mine.pt").read_bytes()
    for tables in (
        {"classes": {"start_from": "trivit"}},
        {"classes": {"teacher": "mine/mine.pt"}},
        {"design": {"without": ["texture"]}},
    ):
        assert "other settings" in edgefer.assert_error(*prepare_trivit(**tables))
    assert Path("mine/mine.pt").read_bytes() == checkpoint_content
    edgefer.assert_success(*prepare_trivit(classes={"prior_correction": 0.5}))


@pytest.mark.parametrize(("cpu_flags", "has_bfloat16"), [("avx2", False), ("avx2 avx512_bf16", True)])
def test_bfloat16_follows_cpu_flags_and_may_change_on_resume(edgefer, monkeypatch, cpu_flags, has_bfloat16):
    write_fer2013(Path(), 60)
    write_tree(Path("root"), {"proc/cpuinfo": f"processor\t: 0\nflags\t\t: {cpu_flags}\n"})
    monkeypatch.setattr("edgefer.utils.system_info.ROOT", Path("root"))
    with DtypeRecorder() as recorder:
        stderr = edgefer.assert_success(*prepare_training("mine", batch_size=2, bfloat16=None)).stderr
    assert (torch.bfloat16 in recorder.dtypes) == has_bfloat16
    assert ("in float32" in stderr) != has_bfloat16
    edgefer.assert_success(*prepare_training("mine", batch_size=2, bfloat16=not has_bfloat16))


def test_model_has_no_eyes_closed_output_without_eye_closure_labels(edgefer):
    write_fer2013(Path(), 60)
    Path("fer2013cues.csv").unlink()
    edgefer.assert_success(*prepare_training("mine"))
    assert not torch.load("mine/mine.pt")["spec"]["eyes_closed"]


@pytest.mark.parametrize(("model", "message"), [("nano", "has no training faces"), ("facefinder", "label.txt")])
def test_missing_data_gives_one_line_error(edgefer, model, message):
    assert message in edgefer.assert_error(*prepare_training("mine", model))


@pytest.mark.parametrize(
    ("recipe", "missing_recipe"), [("pico", "dinov2-base"), ("export/nano-round3.toml", "nano-round2")]
)
def test_missing_checkpoint_error_names_the_recipe_that_creates_it(edgefer, recipe, missing_recipe):
    error = edgefer.assert_error("train", recipe, "--data", ".", "--threads", "1", "--output", "run")
    assert f"checkpoint runs/{missing_recipe}/{missing_recipe}.pt " in error
    assert f"`edgefer train {missing_recipe} --output runs/{missing_recipe} " in error
