"""The registered architectures. benchmarks/zoo.py trains, exports and evaluates them on real data."""

from pathlib import Path

import pytest

from edgefer.errors import InputError
from edgefer.metadata.architectures import ARCHITECTURES, CLASSIFIERS
from support.helpers import read_json_lines

pytestmark = pytest.mark.workstation

torch = pytest.importorskip("torch")

from edgefer.models.checkpoint import load_checkpoint, save_checkpoint
from edgefer.models.factory import create_model
from edgefer.models.litefer import LiteVit, sample_tokens
from edgefer.training.pretrained import load_backbone
from support.architectures import build_model_config, create_meta_model, measure_cost


@pytest.mark.parametrize("name", [name for name in CLASSIFIERS if CLASSIFIERS[name].is_resizable])
def test_resizable_model_accepts_another_input_size(name):
    config = build_model_config(name, size=96)
    outputs = create_meta_model(name, config)(torch.zeros(config.spec.input.get_shape("NCHW"), device="meta"))
    assert config.spec.input.width == 96
    assert outputs.shape == (1, config.output_count + config.spec.input.memory_size)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_registered_cost_equals_measured_cost_and_is_near_published_cost(name):
    architecture = ARCHITECTURES[name]
    assert measure_cost(name) == architecture.cost
    for registered, published in zip(architecture.cost, architecture.published_cost):
        assert published is None or registered == pytest.approx(published, rel=0.15)


@pytest.mark.parametrize(
    ("name", "ablation"),
    [(name, ablation) for name in CLASSIFIERS for ablation in CLASSIFIERS[name].ablations if name != "trivit-paper"],
)
def test_ablation_changes_model_and_is_stored_in_checkpoint(name, ablation):
    torch.manual_seed(0)
    config = build_model_config(name, ablation)
    complete = create_model(name, build_model_config(name)).eval()
    ablated = create_model(name, config).eval()
    inputs = torch.randn(config.spec.input.get_shape("NCHW"))
    if config.spec.input.memory:
        inputs = torch.stack([inputs, inputs.flip(3)], 1)
    with torch.no_grad():
        if complete.state_dict().keys() == ablated.state_dict().keys():
            ablated.load_state_dict(complete.state_dict())
            assert not torch.equal(ablated(inputs), complete(inputs))
        save_checkpoint(Path("ablated.pt"), name, config, ablated)
        loaded, _ = load_checkpoint(Path("ablated.pt"))
        torch.testing.assert_close(loaded(inputs), ablated(inputs), atol=0.02, rtol=0)


def test_trivit_without_any_stream_is_rejected():
    with pytest.raises(InputError, match="disables every stream"):
        create_model("trivit", build_model_config("trivit", "mobilenet", "vit", "texture"))


@pytest.mark.parametrize("name", ["litefer", "pca-cnn", "yolov8-sa"])
def test_model_exports_builds_and_runs(edgefer, real_builder, video_path, name):
    torch.manual_seed(0)
    config = build_model_config(name)
    save_checkpoint(Path("model.pt"), name, config, create_model(name, config))
    edgefer.assert_success("export", "model.pt", "--output", "model.onnx")
    edgefer.assert_success("export", "model.onnx", "--output", "model.plan")
    edgefer.assert_success(
        "run", "--input", video_path, "--engine", "model.onnx", "--duration", "0.1", "--output", "out.jsonl"
    )
    assert [len(row["faces"]) for row in read_json_lines("out.jsonl")] == [1, 1, 1]


@pytest.mark.parametrize(("name", "has_lookahead"), [("trivit", False), ("trivit-paper", True)])
def test_only_paper_trivit_depends_on_next_frame(name, has_lookahead):
    model = create_model(name, build_model_config(name)).eval()
    sequences = torch.randn(2, 2, *CLASSIFIERS[name].input.get_shape("NCHW")[1:])
    sequences[1, 0] = sequences[0, 0]
    with torch.no_grad():
        first_frame_logits = model(sequences)[:, 0]
    assert torch.allclose(*first_frame_logits, atol=1e-5) != has_lookahead


def test_tokens_are_sampled_in_proportion_to_score():
    zeros = torch.zeros(1, 8, 4)
    values = zeros.clone()
    values[0, 2] = 3
    values[0, 5] = 1
    selection = sample_tokens(zeros, zeros, values, 4)
    assert selection[0].argmax(1).tolist() == [2, 2, 2, 5]
    assert selection.sum(2).eq(1).all()


def test_token_sampling_is_continuous_at_token_boundaries():
    zeros = torch.zeros(1, 8, 4)
    values = torch.ones(1, 8, 4)  # Every sampling point lies on the boundary between two tokens.
    perturbation = 1e-6 * torch.arange(8.0)[:, None]
    selections = [sample_tokens(zeros, zeros, values + sign * perturbation, 4) for sign in (1, -1)]
    torch.testing.assert_close(*selections, atol=1e-3, rtol=0)


def test_token_sampling_rounding_error_is_within_fp32_export_tolerance():
    zeros = torch.zeros(64, 196, 64)
    values = 1 + 0.02 * torch.randn(zeros.shape, generator=torch.Generator().manual_seed(0))
    selections = [sample_tokens(zeros, zeros, scale * values, 49) for scale in (1, 3)]  # Only rounding differs.
    torch.testing.assert_close(*selections, atol=1.5e-4, rtol=0)


def test_litevit_fold_inverts_unfold():
    block = LiteVit(4, width=4, layer_count=0, patch_size=2, config=build_model_config("litefer"))
    block.local = block.layers = block.project = block.fuse = torch.nn.Identity()
    features = torch.randn(3, 4, 6, 6)
    assert torch.equal(block(features)[:, 4:], features)


def test_external_landmark_weights_are_loaded_and_frozen():
    source, model = (create_model("tricaffnet", build_model_config("tricaffnet")) for _ in range(2))
    path = Path("external.pth")
    torch.save({"state_dict": {**source.landmarks.state_dict(), "output_layer.weight": torch.ones(1)}}, path)
    load_backbone(model, "landmarks", path)
    torch.testing.assert_close(model.train().landmarks.state_dict(), source.landmarks.state_dict())
    assert model.image.training
    assert not model.landmarks.training
    assert not any(parameter.requires_grad for parameter in model.landmarks.parameters())
    with pytest.raises(InputError, match="has no input_layer"):
        load_backbone(model, "image", path)


def test_error_for_untrained_architecture_names_its_recipe(edgefer, video_path):
    assert "`edgefer train litefer " in edgefer.assert_error("export", "litefer", "--output", "x.onnx")
    assert "`edgefer train litefer " in edgefer.assert_error("run", "--input", video_path, "--engine", "litefer")
