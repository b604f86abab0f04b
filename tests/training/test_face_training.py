"""Training the face networks: their data, targets and tasks."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from edgefer.datasets.wider_face import UNKNOWN, load_photos, read_attributes
from edgefer.errors import InputError
from edgefer.kernels import GEOMETRY_GAIN, Decoder, Image, Sampler
from edgefer.metadata.architectures import build_face_network_spec
from edgefer.metadata.recipe import Schedule
from support.sample_data import write_photos

torch = pytest.importorskip("torch")

ATTRIBUTES_HEADER = "path,face,expression_hidden,eyes_hidden,not_human\n"
LANDMARKS = [(203, 101), (247, 103), (224, 127), (202, 142), (244, 144)]


@pytest.fixture
def bank(tmp_path, portrait):
    from edgefer.training.scenes.photo_bank import PhotoBank

    write_photos(tmp_path, portrait, 8)
    return PhotoBank([load_photos(tmp_path, ("training",))["training"]], torch.device("cpu"))


@pytest.fixture(scope="module")
def sprites():
    from edgefer.training.scenes.sprites import SpriteBank, paint_sprites

    return SpriteBank(paint_sprites(40, [], seed=0), torch.device("cpu"))


def build_transforms(x, y, step, angle, mirror=False):
    from edgefer.training.scenes.affine import build_affine

    step = torch.tensor([float(step)])
    return build_affine(torch.tensor([[float(x), float(y)]]), -step if mirror else step, step, torch.tensor([angle]))


@pytest.mark.parametrize(("model", "batch_size"), [("facefinder", 4), ("facefollower", 32), ("facechecker", 32)])
def test_training_lowers_the_loss(edgefer, portrait, monkeypatch, model, batch_size):
    from edgefer.models.checkpoint import load_checkpoint

    monkeypatch.setattr("edgefer.training.tasks.follower.MINING_BATCHES", 4)
    write_photos(Path(), portrait, 24)
    Path(f"{model}.toml").write_text(
        f'model = "{model}"\n[training]\nsteps = 40\nbatch_size = {batch_size}\nlearning_rate = 3e-3\n'
        "weight_decay = 0.05\nsave_every = 20\nbfloat16 = false\n"
    )
    edgefer.assert_success("train", f"{model}.toml", "--data", ".", "--threads", "1", "--output", "run")
    first, last = (json.loads(line)["loss"] for line in Path("run/log.jsonl").read_text().splitlines())
    assert last < 0.9 * first
    assert load_checkpoint(Path(f"run/{model}.pt"))[1] == build_face_network_spec(model)


@pytest.mark.parametrize("model", ["facefinder-lite", "facefollower-lite"])
def test_steps_can_be_captured_in_a_cuda_graph(tmp_path, portrait, model):
    from edgefer.models.config import ModelConfig
    from edgefer.models.factory import create_model
    from edgefer.training.tasks.face_networks import create_face_task
    from support.capture_check import assert_capturable

    write_photos(tmp_path, portrait, 24)
    task = create_face_task(model, [tmp_path], Schedule(10, 6, 1e-3, 0.0), torch.device("cpu"), None)
    assert_capturable(task, create_model(model, ModelConfig(task.spec)))


@pytest.mark.parametrize("mirror", [False, True])
def test_finder_targets_decode_to_the_labelled_face(bank, sprites, mirror):
    from edgefer.training.tasks.finder import PatchSampler

    view = (200.0, 140.0, 1.7, 2.0)
    patches = PatchSampler(bank, sprites, 192, (44, 200), count=1)
    rows = torch.zeros(1, 1, dtype=torch.long)
    targets = patches.build_targets(rows, build_transforms(*view, mirror), rows == 0)[0].numpy()
    cells = np.column_stack([targets[:, 0] - 0.99, GEOMETRY_GAIN * targets[:, 3:]])
    grid = cells.reshape(12, 2, 12, 2, 15).transpose(0, 2, 1, 3, 4).reshape(12, 12, 60).copy()
    (face,) = Decoder().decode_faces(grid, view, 0.5)
    expected = np.array(LANDMARKS, float)
    if mirror:  # The decoder knows no mirror, so it sees the reflection in the view's vertical axis.
        axis = np.array([math.cos(view[3]), math.sin(view[3])])
        expected = (expected - 2 * np.outer((expected - view[:2]) @ axis, axis))[[1, 0, 2, 4, 3]]
    np.testing.assert_allclose(face.landmarks, expected, atol=0.01)
    np.testing.assert_allclose((face.width, face.height), (92, 116), atol=0.01)


@pytest.mark.parametrize("view", [(224, 118, 0.7, 0.0), (224, 118, 3.4, 0.5), (200, 150, 2.2, -2.0)])
def test_training_crops_match_the_runtime_kernel(bank, view):
    from edgefer.kernels.sampler import COARSE
    from edgefer.training.scenes.renderer import stretch_input

    spec = build_face_network_spec("facechecker").input
    index = bank.labelled.photo[:1]
    width, height = bank.extents[index[0]].tolist()
    pixels = bank.pixels[bank.offsets[index[0]] :][: width * height].view(height, width).numpy()
    expected = np.empty((1, spec.height, spec.width), np.float32)
    Sampler(spec, taps=COARSE).fill(expected, Image.from_array(pixels), view)
    actual = stretch_input(bank.crop(index, build_transforms(*view), spec.width), spec)[0].numpy()
    assert np.abs(actual - expected).mean() < 0.02


def test_occlusion_labels_agree_with_the_changed_pixels(bank, sprites):
    count, size = 300, 64
    torch.manual_seed(0)
    faces = bank.labelled[torch.zeros(count, dtype=torch.long)]
    transforms = build_transforms(224, 118, 2.0, 0.0).expand(count, -1, -1)
    images = torch.full((count, 1, size, size), 10.0)  # Far brighter than any sprite.
    always = torch.ones(count)
    pasted, occlusion = sprites.paste(images, transforms, faces, always > 0, always, torch.zeros_like(images))
    pixels = ((torch.tensor(LANDMARKS) - torch.tensor([224, 118])) / 2 + size / 2).long()
    covered = pasted[:, 0, pixels[:, 1], pixels[:, 0]] < 4
    assert covered[occlusion.eyes_hidden == 1, :2].float().mean() > 0.9
    assert covered[occlusion.eyes_hidden == 0, :2].float().mean() < 0.05
    assert covered[occlusion.expression_hidden == 0, 3:].float().mean() < 0.1
    assert covered[(occlusion.expression_hidden == 1) & (occlusion.eyes_hidden == 0), 3:].float().mean() > 0.7


def test_later_attribute_rows_override_patterns(tmp_path):
    path = tmp_path / "attributes.csv"
    path.write_text(ATTRIBUTES_HEADER + "pets/*,,0,0,1\npets/a.jpg,1,1,,0\n")
    attributes = read_attributes(path, {"pets/a.jpg": 2, "b.jpg": 1})
    assert attributes["pets/a.jpg"].tolist() == [[0, 0, 1], [1, UNKNOWN, 0]]
    assert attributes["b.jpg"].tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("row", ["missing.jpg,,0,0,0", "b.jpg,1,0,0,0", "b.jpg,,yes,0,0", "b.jpg"])
def test_invalid_attribute_row_is_rejected_with_its_line(tmp_path, row):
    path = tmp_path / "attributes.csv"
    path.write_text(ATTRIBUTES_HEADER + row + "\n")
    with pytest.raises(InputError, match="line 2"):
        read_attributes(path, {"b.jpg": 1})
