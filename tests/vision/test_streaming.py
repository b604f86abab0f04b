"""TriViT's attention across frames, as the runtime streams it."""

from contextlib import closing

import numpy as np
import pytest

from edgefer import Analyzer
from edgefer.engines.base import EngineOptions
from edgefer.export.calibration import iter_batches, load_built_in_samples
from edgefer.metadata.artifacts import WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import load_manifest
from edgefer.vision.classifier import Classifier
from edgefer.vision.network import Network
from edgefer.vision.state_history import StateHistory
from support.fakes import coral, gpu
from support.helpers import copy_model, render_scene

SPEC = load_manifest(WEIGHTS_DIRECTORY / "trivit.onnx").model


@pytest.fixture(scope="module")
def frames():
    crops = load_built_in_samples(SPEC).checks[:6]
    # Every other frame shows the spacesuit, so that earlier frames affect the output.
    return [(image, (x, y + 200 * (index % 2), *rest)) for index, (image, (x, y, *rest)) in enumerate(crops)]


@pytest.fixture(scope="module")
def sequence_probabilities(frames):
    torch = pytest.importorskip("torch")
    from edgefer.models.checkpoint import load_checkpoint

    model, _ = load_checkpoint(WEIGHTS_DIRECTORY / "trivit.pt")
    with torch.no_grad():
        return model(torch.from_numpy(next(iter_batches(frames, SPEC, "NCHW")))[None])[0, :, :8].softmax(1).numpy()


@pytest.mark.workstation
@pytest.mark.parametrize(
    ("engine", "tolerance"), [("t.onnx", 1e-4), ("t.plan", 1e-4), ("t.tflite", 0.1), ("trivit_edgetpu.tflite", 0.1)]
)
def test_streaming_matches_inference_on_the_full_sequence(
    edgefer, monkeypatch, tmp_path, find_program, frames, sequence_probabilities, engine, tolerance
):
    if engine.endswith(".plan"):
        gpu.install(monkeypatch, "10.3.0")
        edgefer.assert_success("export", "trivit", "--output", engine, "--precision", "fp32")
    else:
        copy_model("trivit." + engine.rpartition(".")[2], engine)
    if "edgetpu" in engine:
        coral.install_library(monkeypatch, tmp_path, find_program("gcc"))
        coral.copy_compiled_model("trivit")
    with closing(Network.load(tmp_path / engine, "classify", EngineOptions())) as network:
        classifier = Classifier(network)
        history = StateHistory()
        outputs = [classifier.run_streaming([(*frame, history)], index / 10)[0] for index, frame in enumerate(frames)]
        streamed = np.array([classifier.decode_scores(output, [], 0.0)[:8] for output in outputs])
        stateless = np.array(classifier.score_crops(frames))[:, :8]
    np.testing.assert_allclose(streamed, sequence_probabilities, atol=tolerance)
    np.testing.assert_allclose(stateless[0], streamed[0], atol=1e-6)
    assert np.abs(stateless[1:] - streamed[1:]).max() > 0.01


@pytest.mark.parametrize("frame_rate", [10, 15, 30, 60])
def test_state_is_about_100_ms_old_at_any_frame_rate(frame_rate):
    history = StateHistory()
    ages = []
    for time_s in np.arange(2 * frame_rate) / frame_rate:
        stored_s = history.get_state(time_s)
        ages.append(None if stored_s is None else time_s - stored_s)
        history.add_state(time_s, time_s)
    assert ages[0] is None
    assert all(0.095 <= age < 0.095 + 1 / frame_rate for age in ages[frame_rate:])
    assert history.get_state(3.0) is None


def test_each_track_has_its_own_state(portrait):
    def get_first_face_probabilities(*others):
        with Analyzer("trivit.onnx") as analyzer:
            analyzer.process(render_scene(portrait, (160, 180, 100, 0)), 0.0)
            for step in range(1, 6):
                faces = analyzer.process(render_scene(portrait, (160 + step, 180, 100, 0), *others), step / 10)
        assert len(faces) == 1 + len(others)
        return faces[0].probabilities

    assert get_first_face_probabilities((480, 180, 60, 40)) == pytest.approx(get_first_face_probabilities(), abs=1e-5)
