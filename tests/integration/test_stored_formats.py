"""Loading a sample of every version of each stored format. Add samples to tests/stored/, and never change one."""

import json
import lzma
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from edgefer.engines.base import EngineOptions
from edgefer.messaging.outbox import Outbox
from edgefer.metadata.artifacts import WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import hash_file, load_manifest
from edgefer.vision.network import Network
from edgefer.vision.self_test import measure_probe_error
from support.helpers import read_json_lines
from support.sample_data import write_fer2013
from support.servers import PASSWORD

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
VERSIONS = sorted(path.name for path in STORED_DIRECTORY.iterdir())


@pytest.fixture(autouse=True, params=VERSIONS)
def stored_version(request, working_directory):
    """Unpack each version over the earlier ones, since it holds only the formats that changed. Return its name."""
    for name in VERSIONS[: VERSIONS.index(request.param) + 1]:
        for path in (STORED_DIRECTORY / name).iterdir():
            if path.suffix == ".xz":
                Path(path.stem).write_bytes(lzma.decompress(path.read_bytes()))
            else:
                Path(path.name).write_bytes(path.read_bytes())
    return request.param


def test_manifest_loads(stored_version):
    Path("model.tflite").write_bytes(b"model")
    model = load_manifest(Path("model.tflite")).model
    assert (model.labels[1], model.input.get_shape("NHWC"), model.input.framing.scale) == ("happy", (1, 48, 48, 5), 1.1)
    assert (model.outputs, model.output_indices.get("AU04")) == ((9, None) if stored_version == "v1" else (16, 11))


@pytest.mark.workstation
@pytest.mark.parametrize("name", ["nano", "trivit", "facefinder", "facefollower"])
@pytest.mark.parametrize("stored_version", VERSIONS[-1:], indirect=True)
def test_probe_input_and_outputs_are_unchanged(name):
    """Bundled manifests can be regenerated, but users' cannot, so a checksum pins the probe's input too."""
    expected_checksums = {"nano": -10.270, "trivit": -53.560, "facefinder": 47.802, "facefollower": -10.571}
    path = WEIGHTS_DIRECTORY / f"{name}.onnx"
    with closing(Network.open(path, load_manifest(path), EngineOptions())) as network:
        assert measure_probe_error(network) < 0.02
        pixels = network.engine.get_input_buffer()[0].ravel()
        assert pixels @ np.sin(np.arange(pixels.size) ** 2.0) == pytest.approx(expected_checksums[name], abs=0.01)


@pytest.mark.workstation
def test_checkpoint_loads_and_training_state_resumes(edgefer, stored_version):
    """The weights in both samples are all 0.25, so that they compress well. The state is at step 1 of 2."""
    from edgefer.models.checkpoint import load_checkpoint, read_weights_only

    expected_version, expected_outputs = (1, ()) if stored_version == "v1" else (2, ("AU04", "AU26"))
    for name in ("nano.pt", "state.pt"):
        assert read_weights_only(Path(name))["format_version"] == expected_version
    model, spec = load_checkpoint(Path("nano.pt"))
    assert (spec.labels, spec.named_outputs) == (("neutral", "happy"), expected_outputs)
    assert {float(weight.detach().mean()) for weight in model.parameters()} == {0.25}

    write_fer2013(Path(), 60)
    edgefer.assert_success("train", "nano.toml", "--data", ".", "--output", ".")
    assert [record["step"] for record in read_json_lines("log.jsonl")] == [2]
    model, spec = load_checkpoint(Path("nano.pt"))
    assert spec.named_outputs == expected_outputs
    assert model.features[0][0].weight.mean().item() == pytest.approx(0.25, abs=0.01)


@pytest.mark.workstation
@pytest.mark.parametrize("stored_version", VERSIONS[1:], indirect=True)
def test_distillation_pool_is_reused_for_training(edgefer):
    """The pool's format version 1 first appears in v2. Its fingerprint must still match its recipe and data."""
    from edgefer.models.checkpoint import read_weights_only
    from edgefer.training.pool import load_pool

    path = Path("pool.pt")
    content = read_weights_only(path)
    assert content["format_version"] == 1
    pool = load_pool(path, content["fingerprint"])
    assert (pool.images.shape, pool.images.sum()) == ((4, 1, 48, 48), 700798)
    assert pool.targets[0].tolist() == pytest.approx([0.25, 0.75, 0.501, 1, 1, 1, 1, 1], abs=1e-3)

    original_hash = hash_file(path)
    write_fer2013(Path(), 60)
    edgefer.assert_success("train", "student.toml", "--data", ".", "--output", "student")
    assert hash_file(path) == original_hash


def test_outbox_migrates_and_keeps_unsent_alerts(stored_version):
    for _ in range(2):  # The second iteration opens the file that the first one migrated.
        with closing(Outbox(Path("outbox.sqlite"), 1000)) as outbox:
            outbox.start({}, print)
            messages = outbox.get_unsent("alerts")
            assert [(message.content.id, message.age_s) for message in messages] == [("0", None), ("1", None)]
            assert [message.sequence for message in messages] == ([1, 2] if stored_version == "v1" else [2, 3])
            assert len(outbox.pop_restored_alerts()) == (0 if stored_version == "v1" else 2)
            assert not outbox.get_errors()


def test_context_loads_and_is_saved_in_current_version(edgefer):
    Path("c.toml").write_text('robot = "r"\nstate_folder = "."\n[[cameras]]\nsource = "0"')
    context = json.loads(edgefer.assert_success("service", "context", "--config", "c.toml").stdout)
    assert (context["bed"], context["paused"]) == ("7", True)
    context = json.loads(edgefer.assert_success("service", "context", "--config", "c.toml", "--driving").stdout)
    assert (context["bed"], context["paused"], context["driving"]) == ("7", True, True)
    assert json.loads(Path("r.context.json").read_text())["format_version"] == 2


def test_benchmark_results_can_be_compared(edgefer):
    assert "1,468.7 to 1,468.7" in edgefer.assert_success("bench", "--compare", "bench.json", "bench.json").stdout


@pytest.mark.workstation
def test_hub_database_migrates_and_keeps_its_rows(stored_version):
    from edgefer.hub.accounts import Accounts
    from edgefer.hub.db import dashboard, schema
    from edgefer.hub.db.connection import open_database

    database = open_database("hub.sqlite")
    assert Accounts(database).sign_in("nurse", PASSWORD, "")
    with database.connect() as connection:
        assert [row.note for row in connection.execute(schema.alerts.select())] == ["Turned"]
        assert [row.seconds for row in connection.execute(schema.summaries.select())] == [{"watching": 60}]
        assert [tile.camera.bed for tile in dashboard.load_tiles(connection)] == ["4"]
        assert len(connection.execute(schema.cursors.select()).all()) == (stored_version != "v1")
    database.dispose()
