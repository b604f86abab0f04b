"""A one-node ONNX model, for engine tests that need no real network."""

from onnx import TensorProto, helper


def create_identity_model(shape, element_type=TensorProto.FLOAT):
    """Return a serialized model whose output equals its input. A string in `shape` is a dynamic dimension."""
    input_info, output_info = (helper.make_tensor_value_info(name, element_type, shape) for name in ("x", "y"))
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "identity", [input_info], [output_info])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 16)], ir_version=8).SerializeToString()
