"""What a function on tensors needs on either side of MLIR's fusion and bufferisation."""

from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from vkrun.compilers.mlir import ir

RESIZED = "a tensor cannot change its size in a loop or a branch"
_TARGETS = "vkrun.targets"  # For each result, the argument that it updates, or -1.
# The operand that an op updates to give its result.
_DESTINATIONS = {
    "tensor.cast": 0,
    "tensor.insert": 1,
    "tensor.insert_slice": 1,
    "vector.transfer_write": 1,
    "bufferization.materialize_in_destination": 1,
}
# The dialects that may work on tensors.
_DIALECTS = {
    *("arith", "bufferization", "builtin", "cf", "func", "linalg", "math", "scf", "tensor", "ub"),
    "vector",
}


def check_dialects(function: Operation) -> None:
    """Bufferisation says only that some op was left over, without naming it."""
    for op in ir.reached(function):
        name, types = ir.name_of(op), (*op.operand_types, *op.result_types)
        on_tensors = any(isinstance(each, builtin.TensorType) for each in types)
        if on_tensors and name.partition(".")[0] not in _DIALECTS:
            raise ir.refusal(op, "convert its dialect to linalg first, as --pipeline can")
        if any("sparse_tensor" in str(getattr(each, "encoding", "")) for each in types):
            raise ir.refusal(op, "sparse tensors are not supported")


def targets_of_results(function: Operation, names: list[str]) -> tuple[list[int], list[Any]]:
    """The position of the argument that receives each result, and the types of the new ones.

    A result goes to the argument that it updates, or else to a new one, which is added to `names`.
    """
    body, count = ir.body_of(function), len(names)
    terminator: Any = body.last_op
    targets: list[int] = []
    added: list[Any] = []
    kept = ir.get(function, _TARGETS)
    for number, result in enumerate(terminator.operands):
        origin, type_ = origin_of(result), result.type
        if kept is not None:
            origin = body.args[kept[number]] if kept[number] >= 0 else result
        free = [x.index for x in body.args if x is origin and x.index not in targets]
        if (
            free
            and ir.is_array(result)
            and _is_alike(origin, result)
            and not (kept and kept[number] < 0)
        ):
            targets += free
            continue
        targets.append(count + len(added))
        added.append(type_ if ir.is_array(result) else builtin.MemRefType(type_, []))
        names.append("result" if len(terminator.operands) == 1 else f"result{number}")
    return targets, added


def _is_alike(a: SSAValue, b: SSAValue) -> bool:
    """Bufferisation gives an argument a layout, which it does not give a result."""
    kinds = [
        (type(x.type), ir.shape_of(x.type), ir.lanes_of(x.type), ir.element_of(x.type))
        for x in (a, b)
    ]
    return kinds[0] == kinds[1]


def keep_targets(before: Operation, after: Operation) -> None:
    """Have each result go where it went before the user's passes, so that a call stays the same."""
    old = {ir.get(op, "sym_name"): op for op in ir.children_of(before) if _has_one_block(op)}
    for function in filter(_has_one_block, ir.children_of(after)):
        earlier = old.get(ir.get(function, "sym_name"))
        if earlier and _counts(earlier) == _counts(function):
            count, _ = _counts(earlier)
            targets, _ = targets_of_results(earlier, [""] * count)
            listed = ", ".join(str(each if each < count else -1) for each in targets)
            function.attributes[_TARGETS] = ir.attribute(f"[{listed}]")


def _has_one_block(op: Operation) -> bool:
    return ir.name_of(op) == "func.func" and len(op.regions[0].blocks) == 1


def _counts(function: Operation) -> tuple[int, int]:
    type_ = ir.get(function, "function_type")
    return len(type_.inputs), len(type_.outputs)


def reads_of_nothing(function: Operation) -> list[str]:
    """A warning for each op that uses the elements of a `tensor.empty`."""
    return [
        f"{ir.where(op)}: this op reads a tensor.empty, whose elements are undefined: fill it first"
        for op in ir.reached(function)
        if ir.name_of(op) == "linalg.generic"
        for tensor, element in zip(op.operands, ir.body_of(op).args, strict=True)
        if element.first_use and isinstance(tensor, OpResult)
        if ir.name_of(tensor.op) == "tensor.empty" and 0 not in ir.shape_of(tensor.type)
    ]


def results_to_arguments(function: Operation, names: list[str], copies_first: bool) -> list[int]:
    """Write each result to its argument. The function goes on returning its tensors.

    This gives the position of the argument for each of those. With `copies_first`, every result is
    copied aside before any argument is overwritten, so results may be arguments that change places.
    """
    body = ir.body_of(function)
    terminator: Any = body.last_op
    results, count = list(terminator.operands), len(body.args)
    positions, added = targets_of_results(function, names)
    for type_ in added:
        body.insert_arg(type_, len(body.args))
    if copies_first:
        results = [_copy_of(each, terminator) if ir.is_tensor(each) else each for each in results]
    tied = [number for number, position in enumerate(positions) if position < count]
    returned: dict[BlockArgument, SSAValue] = {}
    saved: dict[SSAValue, SSAValue] = {}  # A repeated result is left to `copy_strays`.
    # An untied result may be an argument's old value, so it is saved before any is overwritten.
    for number in sorted(range(len(results)), key=tied.__contains__):
        result, target = results[number], body.args[positions[number]]
        if ir.is_tensor(result):
            if number not in tied or origin_of(result) is not target:
                what = f'dimension {{0}} of "{names[target.index]}" is not the size of the result'
                assert_same_shape(result, target, what, terminator)
            if number in tied or result not in (*saved, *(results[each] for each in tied)):
                saved[result] = _materialised(result, target, terminator)
            returned[target] = result
        else:
            name = "memref.copy" if ir.is_memref(result) else "memref.store"
            ir.insert_before(terminator, ir.create(name, [result, target]))
    terminator.operands = [saved[result] for result in returned.values()]
    types = [value.type for value in body.args], [value.type for value in returned]
    function.properties["function_type"] = builtin.FunctionType.from_lists(*types)
    # Bufferisation would otherwise use an input as scratch memory.
    flags = (f"{{bufferization.writable = {str(x in returned).lower()}}}" for x in body.args)
    function.properties["arg_attrs"] = ir.attribute(f"[{', '.join(flags)}]")
    function.properties.pop("res_attrs", None)
    function.attributes.pop(_TARGETS, None)
    function.properties.pop("sym_visibility", None)
    return [target.index for target in returned]


def carry_in_place(module: Operation) -> None:
    """Bufferisation refuses a loop whose next tensor is not in the memory of the last one."""
    for loop in [op for op in module.walk() if ir.name_of(op) == "scf.for"]:
        body = ir.body_of(loop)
        terminator: Any = body.last_op
        for new, old in zip(terminator.operands, body.args[1:], strict=True):
            if ir.is_tensor(new) and origin_of(new) is not old:
                assert_same_shape(new, old, RESIZED, terminator)
        terminator.operands = [
            _materialised(new, old, terminator) if isinstance(new.type, builtin.TensorType) else new
            for new, old in zip(terminator.operands, body.args[1:], strict=True)
        ]


def read_only_inputs(module: Operation) -> None:
    """Give an elementwise op that reads its `outs` those tensors as inputs too.

    MLIR's elementwise fusion otherwise repeats its update for every step of a larger consumer.
    """
    for op in [op for op in module.walk() if ir.name_of(op) == "linalg.generic" and op.results]:
        if set(ir.get(op, "iterator_types")) - {"parallel"}:
            continue
        body, maps = ir.body_of(op), [*map(builtin.AffineMapAttr, ir.get(op, "indexing_maps"))]
        inputs, outputs = ir.segments(op, list(zip(op.operands, maps, body.args, strict=True)))
        for tensor, map_, element in outputs:
            if element.first_use:
                element.replace_all_uses_with(body.insert_arg(element.type, len(inputs)))
                inputs.append((tensor, map_, element))
        op.operands = [tensor for tensor, _, _ in inputs + outputs]
        op.properties["indexing_maps"] = builtin.ArrayAttr(map_ for _, map_, _ in inputs + outputs)
        op.properties["operandSegmentSizes"] = ir.attribute(
            f"array<i32: {len(inputs)}, {len(outputs)}>"
        )


def allow_fusing_in_contractions(module: Operation) -> None:
    """Flag the product and the sum of each contraction, before fusion adds ops to its body."""
    for op in ir.find(module, "linalg.generic"):
        steps = [each for each in ir.children_of(op)[:-1] if ir.name_of(each) != "arith.extf"]
        is_product = [*map(ir.name_of, steps)] == ["arith.mulf", "arith.addf"]
        if is_product and "reduction" in ir.get(op, "iterator_types"):
            for each in steps:
                if ir.get(each, "fastmath", "none") == "none":
                    each.properties["fastmath"] = ir.attribute("#arith.fastmath<contract>")


def copy_strays(function: Operation, targets: list[int]) -> None:
    """Copy each result that bufferisation has left in a temporary into its target argument."""
    body = ir.body_of(function)
    terminator: Any = body.last_op
    for result, target in zip(terminator.operands, targets, strict=True):
        if result is not body.args[target]:
            ir.insert_before(terminator, ir.create("memref.copy", [result, body.args[target]]))


def assert_same_shape(tensor: SSAValue, target: SSAValue, message: str, before: Operation) -> None:
    """Bufferisation assumes that dynamic sizes agree. The message may name the axis as {0}."""
    dim = "tensor.dim" if ir.is_tensor(target) else "memref.dim"
    for axis, size in enumerate(ir.shape_of(tensor.type)):
        if size == ir.DYNAMIC:
            number = ir.index_before(before, axis)
            sides = [("tensor.dim", tensor), (dim, target)]
            sizes = [ir.value_before(before, name, [x, number], "index") for name, x in sides]
            equal = ir.value_before(before, "arith.cmpi", sizes, "i1", {"predicate": "0"})
            said = builtin.StringAttr(message.replace("{0}", str(axis)))
            ir.insert_before(before, ir.create("cf.assert", [equal], (), {"msg": said}))


def _copy_of(tensor: SSAValue, before: Operation) -> SSAValue:
    counts = {"operandSegmentSizes": "array<i32: 0, 1, 0>"}
    return ir.value_before(before, "bufferization.alloc_tensor", [tensor], tensor.type, counts)


def _materialised(value: SSAValue, target: SSAValue, before: Operation) -> SSAValue:
    # A loop that already updates the target needs no such op, and MLIR would report a conflict.
    from_loop = isinstance(value, OpResult) and ir.name_of(value.op).startswith("scf.for")
    if value is target or (from_loop and origin_of(value) is target):
        return value
    op = ir.create("bufferization.materialize_in_destination", [value, target], [value.type])
    ir.insert_before(before, op)
    return op.results[0]


def origin_of(value: SSAValue) -> SSAValue:
    """The value that this one is an updated version of."""
    while isinstance(value, OpResult):
        op, name = value.op, ir.name_of(value.op)
        if name in _DESTINATIONS:
            value = op.operands[_DESTINATIONS[name]]
        elif name.startswith(("linalg.", "scf.for")) and op.operands:
            value = op.operands[value.index - len(op.results)]
        elif name == "func.call" and (
            blocks := ir.lookup(op, ir.get(op, "callee")).regions[0].blocks
        ):
            terminator: Any = blocks[0].last_op
            origin = origin_of(terminator.operands[value.index]) if len(blocks) == 1 else value
            if not isinstance(origin, BlockArgument):
                break
            value = op.operands[origin.index]
        else:
            break
    return value
