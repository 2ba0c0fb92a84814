"""Making a function write each result into the argument that receives it: an out parameter."""

from xdsl.dialects import builtin
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis import destinations
from vkrun.compilers.mlir.ir import assertions
from vkrun.compilers.mlir.passes.manager import CompilationUnit


def convert(unit: CompilationUnit, copies_first: bool = False) -> None:
    """Add the signature's trailing arguments to the entry point, and write each result to its own.

    The function then returns its tensors, in the order of `EntrySignature.tensor_results`, and
    after them the dynamic sizes of its trailing arguments.
    """
    function, (names, types, results, _) = unit.entry_point(), unit.signature
    body, terminator = ir.body_of(function), ir.terminator_of(function)
    values, first_trailing = list(terminator.operands), len(body.args)
    for type_ in types[first_trailing:]:
        body.insert_arg(type_, len(body.args))
    sizes = [
        size
        for value, result in zip(values, results, strict=True)
        if not result.is_in_place
        for size in _dynamic_sizes(value, terminator)
    ]
    if copies_first:
        values = [_copy_of(each, terminator) if ir.is_tensor(each) else each for each in values]
    in_place = [value for value, result in zip(values, results, strict=True) if result.is_in_place]
    returned: dict[BlockArgument, SSAValue] = {}
    saved: dict[SSAValue, SSAValue] = {}  # A repeated result is left to `result_copies`.
    # Another result may be a destination's old value, so it is saved before any is overwritten.
    for value, result in sorted(zip(values, results, strict=True), key=lambda x: x[1].is_in_place):
        target = body.args[result.argument]
        if ir.is_tensor(value):
            if destinations.origin_of(value) is not target:
                name = (
                    f'"{names[target.index]}"'
                    if target.index >= first_trailing
                    else "a destination"
                )
                what = f"dimension {{0}} of {name} is not the size of the result"
                assertions.assert_same_shape(terminator, value, target, what)
            if result.is_in_place or value not in (*saved, *in_place):
                saved[value] = materialized(value, target, terminator)
            returned[target] = value
        else:
            name = "memref.copy" if ir.is_memref(value) else "memref.store"
            ir.insert_before(terminator, ir.create(name, [value, target]))
    terminator.operands = [*(saved[value] for value in returned.values()), *sizes]
    outputs = [value.type for value in (*returned, *sizes)]
    function.properties["function_type"] = builtin.FunctionType.from_lists(types, outputs)
    # Bufferisation would otherwise use an input as scratch memory.
    flags = (f"{{bufferization.writable = {str(x in returned).lower()}}}" for x in body.args)
    function.properties["arg_attrs"] = ir.attribute(f"[{', '.join(flags)}]")
    function.properties.pop("res_attrs", None)
    function.properties.pop("sym_visibility", None)


def convert_with_copies(unit: CompilationUnit) -> None:
    """Do as `convert` does, but copy every result aside before any argument is overwritten."""
    convert(unit, copies_first=True)


def materialized(value: SSAValue, target: SSAValue, before: Operation) -> SSAValue:
    """Return a tensor with the same elements, which bufferisation will put in a target's memory."""
    # A loop that already updates the target needs no such op, and MLIR would report a conflict.
    from_loop = isinstance(value, OpResult) and ir.name_of(value.op).startswith("scf.for")
    if value is target or (from_loop and destinations.origin_of(value) is target):
        return value
    name = "bufferization.materialize_in_destination"
    return ir.value_before(before, name, [value, target], value.type)


def _dynamic_sizes(value: SSAValue, before: Operation) -> list[SSAValue]:
    source = _shape_source(value)
    return [
        ir.size_before(before, source, axis)
        for axis, size in enumerate(ir.shape_of(value.type))
        if size == ir.DYNAMIC
    ]


def _shape_source(value: SSAValue) -> SSAValue:
    """Return the earliest version of an array that has its rank.

    MLIR cannot trace a size back through a loop. It would build the result in its argument, and
    then take the size from there, whatever that is.
    """
    origin = destinations.origin_of(value)
    return origin if len(ir.shape_of(origin.type)) == len(ir.shape_of(value.type)) else value


def _copy_of(tensor: SSAValue, before: Operation) -> SSAValue:
    counts = {"operandSegmentSizes": "array<i32: 0, 1, 0>"}
    return ir.value_before(before, "bufferization.alloc_tensor", [tensor], tensor.type, counts)
