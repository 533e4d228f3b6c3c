"""Intel's step 4 without an engine: the scale file that INC would derive from measurements."""

from kiln.core.inc.nodes import (
    BLOCK_MATMULS,
    CACHES,
    FUSED_ATTENTION,
    MATMULS,
    Node,
    Nodes,
    ScaleNode,
    ScaleNodes,
    expert_matrix,
    globally_numbered_ops,
    is_moe_op,
    leaf_name,
)
from kiln.core.numerics.devices import DeviceProfile
from kiln.core.numerics.scale_methods import ScaleMethod
from kiln.core.numerics.scale_rules import scale_product


def derive_scales(nodes: Nodes, method: ScaleMethod, device: DeviceProfile) -> ScaleNodes:
    """Each node's scales, under a method that `follows_from_measurements`.

    INC trusts each entry of a scale file, and derives the missing ones when it starts. So a node is left out when
    its kind is unknown, or when its recorded weight may be another expert's, as after `expand`.
    """
    misnumbered = globally_numbered_ops(nodes)
    scales = {}
    for name, node in nodes.items():
        matrix = expert_matrix(name)
        if matrix and matrix.op in misnumbered:
            continue
        if entry := _scale_node(name, node, method, device):
            scales[name] = entry
    return scales


def _scale_node(name: str, node: Node, method: ScaleMethod, device: DeviceProfile) -> ScaleNode | None:
    inputs = tuple(method.activation_scale(maxabs, device) for maxabs in node.inputs)
    outputs = tuple(method.activation_scale(maxabs, device) for maxabs in node.outputs)
    leaf = leaf_name(name)
    if node.weight is not None:
        weight = method.weight_scale_from_maxabs(node.weight, device)
        row_parallel = len(outputs) == 2
        return ScaleNode(inputs, (outputs[0] if row_parallel else scale_product(inputs[0], weight),), weight)
    if leaf in BLOCK_MATMULS and outputs:
        return ScaleNode((inputs[0], outputs[0]), (scale_product(inputs[0], outputs[0]),))
    if leaf in (*MATMULS, *BLOCK_MATMULS):
        return ScaleNode(inputs, (scale_product(*inputs),))
    if leaf in CACHES:
        return ScaleNode(inputs, inputs)
    if (leaf == FUSED_ATTENTION or is_moe_op(name)) and len(outputs) > 1:
        # The further outputs (attention probabilities, each expert's intermediate) are cast inside the op.
        return ScaleNode(inputs + outputs[1:], outputs[:1])
    return None
