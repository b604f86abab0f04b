"""Shape folding and the NumPy evaluator, compared with ONNX Runtime."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from edgefer.engines.base import GPU_BATCHES
from edgefer.errors import ExportError
from edgefer.export.onnx_evaluator import open_evaluator
from edgefer.export.targets.onnx_shapes import fold_shapes
from edgefer.metadata.artifacts import BUNDLED_MODELS, WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import load_manifest


def make_model(nodes, shape, **constants):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 16)], ir_version=8)


def make_random_values(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_same_outputs(model, reference_model, images, use_onnxruntime=False):
    (expected,) = open_evaluator(reference_model, "reference", use_onnxruntime=True).run(None, {"images": images})
    (actual,) = open_evaluator(model, "model", use_onnxruntime).run(None, {"images": images})
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, 0, 1e-4 * abs(expected).max())


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_bundled_models_fold_completely_and_evaluate_in_numpy(name):
    path = WEIGHTS_DIRECTORY / f"{name}.onnx"
    model = onnx.load(path)
    preprocessing = load_manifest(path).model.input
    folded = fold_shapes(model, GPU_BATCHES)
    assert not {"Shape", "Cast", "ConstantOfShape"} & {node.op_type for node in folded.graph.node}
    for batch_size in GPU_BATCHES:
        assert_same_outputs(
            folded, model, make_random_values(*preprocessing.get_shape("NCHW", batch_size)), use_onnxruntime=True
        )
    assert_same_outputs(model, model, make_random_values(*preprocessing.get_shape("NCHW", 2)))


@pytest.mark.parametrize(("batch_sizes", "is_static"), [((1, 4), False), ((4,), True)])
def test_batch_dependent_value_is_folded_only_for_single_batch_size(batch_sizes, is_static):
    nodes = [
        helper.make_node("Shape", ["images"], ["shape"], end=1),
        helper.make_node("Cast", ["shape"], ["batch_size"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["images", "batch_size"], ["scores"]),
    ]
    model = make_model(nodes, ["batch", 1, 2, 2])
    folded = fold_shapes(model, batch_sizes)
    assert len(folded.graph.node) == (1 if is_static else 3)
    for batch_size in batch_sizes:
        assert_same_outputs(folded, model, make_random_values(batch_size, 1, 2, 2), use_onnxruntime=True)


def generate_integer_lists(low, high, length):
    return st.lists(st.integers(low, high), min_size=length, max_size=length)


@given(
    st.sampled_from(["Conv", "MaxPool", "AveragePool"]),
    st.fixed_dictionaries(
        {
            "kernel_shape": generate_integer_lists(2, 3, 2),
            "strides": generate_integer_lists(1, 3, 2),
            "pads": generate_integer_lists(0, 1, 4),
        }
    ),
    generate_integer_lists(1, 2, 2),
    st.sampled_from([1, 2, 4]),
    st.booleans(),
)
def test_window_operators_match_onnxruntime(operator, attributes, dilations, group_count, has_bias_or_counts_padding):
    constants = {}
    if operator == "AveragePool":
        attributes["count_include_pad"] = int(has_bias_or_counts_padding)
    else:
        attributes["dilations"] = dilations
    if operator == "Conv":
        attributes["group"] = group_count
        constants["weights"] = make_random_values(8, 4 // group_count, *attributes["kernel_shape"])
        if has_bias_or_counts_padding:
            constants["bias"] = make_random_values(8)
    node = helper.make_node(operator, ["images", *constants], ["scores"], **attributes)
    model = make_model([node], [2, 4, 9, 7], **constants)
    assert_same_outputs(model, model, make_random_values(2, 4, 9, 7))


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("MaxPool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
        ("Resize", ["", "scales"], {"mode": "linear"}),
    ],
)
def test_unsupported_attributes_use_onnx_reference_implementation(operator, inputs, attributes):
    node = helper.make_node(operator, ["images", *inputs], ["scores"], **attributes)
    model = make_model([node], [1, 1, 6, 6], scales=np.float32([1, 1, 2, 2]))
    assert_same_outputs(model, model, make_random_values(1, 1, 6, 6))


def test_error_names_unknown_operator():
    model = make_model([helper.make_node("UnknownOperator", ["images"], ["scores"])], [1, 1, 2, 2])
    with pytest.raises(ExportError, match=r"ward\.onnx.*UnknownOperator"):
        open_evaluator(model, "ward.onnx", use_onnxruntime=False).run(None, {"images": make_random_values(1, 1, 2, 2)})


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("operator", ["Conv", "MaxPool", "AveragePool"])
def test_automatic_padding_matches_onnxruntime(operator, auto_pad):
    constants = {"weights": make_random_values(2, 1, 3, 3)} if operator == "Conv" else {}
    attributes = {"auto_pad": auto_pad, "kernel_shape": [3, 3], "strides": [2, 2]}
    node = helper.make_node(operator, ["images", *constants], ["scores"], **attributes)
    model = make_model([node], [1, 1, 6, 7], **constants)
    assert_same_outputs(model, model, make_random_values(1, 1, 6, 7))
