"""Rewrites of a program that suit the CPU kernels."""

import dataclasses
import math

from tinynet._cpu import lib
from tinynet.backends.cpu.conv.epilogue import Epilogue, epilogue_of, with_epilogue
from tinynet.backends.cpu.kernels.batch_norm import MOMENTS
from tinynet.backends.cpu.planning.int8_packing import Int8Packer, with_paired_taps
from tinynet.ir.geometry import Axis, Geometry
from tinynet.ir.rewrite import consumers
from tinynet.ir.tensor import Spec, Tensor, input_, is_filled, scalar
from tinynet.ops.convolution import gather, per_channel, scatter, weight_gradient
from tinynet.ops.integer import quantize
from tinynet.ops.movement import reshape, storage
from tinynet.ops.pointwise import add, broadcast_like, maximum, minimum, multiply
from tinynet.ops.reductions import sum_
from tinynet.passes.fold_upsample import UPSAMPLING_RULES, fold_upsampled_int8_input, pooling_weight
from tinynet.passes.lower import Expansions
from tinynet.passes.program import Program


def _checkable(x: Tensor) -> Tensor:
    """Kernels check inputs and unbatched tensors. This sum is NaN if any value is not finite."""
    return sum_(x * 0.0, batch=True) if x.batched and storage(x).op is not input_ else x


def _reshaped_linear(node: Tensor) -> Tensor:
    """The same op in a faster form: one whose window is the whole image is a dense layer, or a sum."""
    if node.inputs[0].dtype == "int8":
        return with_paired_taps(node)
    old = node.attrs["geometry"]
    whole = all(axis._replace(stride=1) == Axis(axis.wide, 1, axis.wide) for axis in old.axes)
    if old.axes and whole and node.op is not weight_gradient and (weight := pooling_weight(node)) is not None:
        x = node.inputs[0]
        return (
            sum_(x, axis=range(1, len(x.shape)), keepdims=True) * weight
            if node.op is gather
            else broadcast_like(x * weight, node)
        )
    if not old.axes or not whole or old.groups > 1 or old.table:
        return node
    new = Geometry((), math.prod(old.wide_shape), old.narrow_channels)
    x, other, *bias = node.inputs
    if node.op is scatter:
        bias = [broadcast_like(per_channel(b, node), Spec(node.shape, False)) for b in bias]
    other = reshape(other, shape=(-1,) if node.op is weight_gradient else new.weight_shape)
    flat = node.op(reshape(x, shape=(-1,)), other, *(reshape(b, shape=(-1,)) for b in bias), geometry=new)
    return reshape(flat, shape=node.shape)


def _absorbed(linear: Tensor, node: Tensor, operand: Tensor) -> Tensor | None:
    """`linear` with `node(linear, operand)` in its epilogue, if that can be."""
    epilogue = epilogue_of(linear)
    if node.op in (maximum, minimum) and (bound := scalar(operand)) is not None:
        limit = max if node.op is maximum else min
        return with_epilogue(linear, low=limit(epilogue.low, bound), high=limit(epilogue.high, bound))
    vector = (node.shape[0], *[1] * (len(node.shape) - 1))
    if epilogue.form == lib.FORM_SCALED or epilogue != Epilogue(epilogue.form) or operand.batched:
        return None
    words, weight, bias, scale = linear.inputs
    if (operand.size > 1 and operand.shape != vector) or not is_filled(bias, 0):
        return None
    values = reshape(broadcast_like(operand, Spec(vector, False)), shape=(-1,))
    if node.op is add:
        return linear.with_inputs([words, weight, values, scale])
    return linear.with_inputs([words, weight, bias, values]) if node.op is multiply and is_filled(scale, 1) else None


def _fuse_epilogues(program: Program, words: Int8Packer) -> Program:
    users, roots = consumers(program.nodes), set(program.roots)
    done: dict[Tensor, Tensor] = {}
    for node in program.nodes:
        inputs = [done[x] for x in node.inputs]
        only_reader = bool(inputs) and len(users[node.inputs[0]]) == 1 and node.inputs[0] not in roots
        result = None
        if node.op is quantize and node not in roots and all(user.op in (gather, scatter) for user in users[node]):
            result = words.quantized(inputs[0], node.attrs["scale"], users[node], only_reader)
        elif node.op in (gather, scatter) and node.inputs[0].op is quantize:
            result = words.linear(node, inputs[0])
        elif node.dtype != "float32" and node.batched:
            raise ValueError("an int8 tensor must go from quantize straight into dense, conv or deconv")
        elif node.op in (maximum, minimum, add, multiply) and only_reader and inputs[0].op in (gather, scatter):
            result = _absorbed(inputs[0], node, inputs[1]) if inputs[0].spec == node.spec else None
        done[node] = node.with_inputs(inputs) if result is None else result
    return program.with_roots([done[root] for root in program.roots])


def prepare(program: Program, words: Int8Packer) -> Program:
    program = dataclasses.replace(program, checked=tuple(map(_checkable, program.checked)))
    expansions: Expansions = dict.fromkeys((gather, scatter, weight_gradient), _reshaped_linear)
    lowered = program.lower(MOMENTS, expansions, rules=[*UPSAMPLING_RULES, fold_upsampled_int8_input])
    return _fuse_epilogues(lowered, words)
