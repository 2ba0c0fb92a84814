"""The globals of `ml_program`, as constants and as memory that keeps its value between calls.

MLIR's own bufferisation lets a store change a tensor that was loaded before it.
"""

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.bufferization import out_params
from vkrun.compilers.mlir.passes.manager import CompilationUnit

LOAD, STORE = "ml_program.global_load", "ml_program.global_store"
_MEMORY = "vkrun.memory"  # An attribute of a mutable global: the name of its `memref.global`.


def declare(unit: CompilationUnit) -> None:
    """Replace each load of a constant global by its value, and give the others their memory."""
    for op in ir.find(unit.module, LOAD, f"{LOAD}_const", STORE):
        definition = _definition_of(op)
        type_, value = ir.get(definition, "type"), definition.properties.get("value")
        if ir.DYNAMIC in ir.shape_of(type_) or isinstance(type_, builtin.MemRefType):
            raise ir.refusal(op, "its global must be a scalar, or a tensor of a static shape")
        if isinstance(value, builtin.UnregisteredAttr):
            raise ir.refusal(op, "its global has no value in the file: export it with its weights")
        if ir.get(definition, "is_mutable"):
            if _MEMORY not in definition.attributes:
                _add_memory(definition, type_, value)
        else:
            constant = ir.value_before(op, "arith.constant", (), type_, {"value": value or ""})
            Rewriter.replace_op(op, [], [constant])


def _definition_of(access: Operation) -> Operation:
    return ir.lookup(access, ir.get(access, "global"))


def _add_memory(definition: Operation, type_: Attribute, value: Attribute | None) -> None:
    name = builtin.StringAttr(f"{ir.get(definition, 'sym_name')}.memory")
    if not isinstance(type_, builtin.TensorType):
        text = ir.spelled(value) if value else None
        value = (
            ir.attribute(f"dense<{text.partition(' : ')[0]}> : tensor<{type_}>") if text else None
        )
        type_ = builtin.TensorType(type_, [])
    attributes: dict[str, str | Attribute] = {
        "sym_name": name,
        "sym_visibility": '"private"',
        "type": builtin.MemRefType(type_.element_type, type_.shape),
        "initial_value": value or "unit",
    }
    ir.insert_before(definition, ir.create("memref.global", attributes=attributes))
    definition.attributes[_MEMORY] = name
    definition.properties.pop("value", None)


def memory_of(access: Operation, place: Operation | None = None) -> SSAValue:
    """Insert the memref of the global that an op loads or stores, by default in front of it."""
    name = ir.get(_definition_of(access), _MEMORY)
    type_, symbol = ir.get(ir.lookup(access, [name]), "type"), builtin.SymbolRefAttr(name)
    return ir.value_before(place or access, "memref.get_global", (), type_, {"name": symbol})


def update_in_place(unit: CompilationUnit) -> None:
    """Treat a global that only the entry point's own block uses as a tensor that it updates.

    Loads become the value that was stored last, and the last of all is written back at the end.
    So bufferisation sees every use, and a new row of a cache needs no copy of the rest.
    """
    body, accesses = ir.body_of(unit.entry_point()), dict[Operation, list[Operation]]()
    for op in ir.find(unit.module, LOAD, STORE):
        accesses.setdefault(_definition_of(op), []).append(op)
    for definition, ops in accesses.items():
        type_, end = ir.get(definition, "type"), body.last_op
        if not isinstance(type_, builtin.TensorType) or any(op.parent is not body for op in ops):
            continue
        assert end is not None
        memory, is_stored = memory_of(ops[0], body.first_op), STORE in map(ir.name_of, ops)
        flags = dict.fromkeys(["restrict", "writable"][: 1 + is_stored], "unit")
        start = ir.create("bufferization.to_tensor", [memory], [type_], flags, (), ops[0].location)
        Rewriter.insert_op(start, InsertPoint.after(memory.owner))  # type: ignore[arg-type]
        value: SSAValue = start.results[0]
        for op in ops:
            value = op.operands[0] if op.operands else value
            Rewriter.replace_op(op, [], [value] * len(op.results))
        if is_stored:
            _store(out_params.materialized(value, start.results[0], end), memory, end)


def copy_on_access(unit: CompilationUnit) -> None:
    """Make each load and each store that is left a copy of the whole global."""
    for op in ir.find(unit.module, LOAD, STORE):
        memory = memory_of(op)
        if op.operands:
            _store(op.operands[0], memory, op)
            Rewriter.erase_op(op)
        else:
            Rewriter.replace_op(op, [], [_loaded(memory, op)])
    for op in ir.find(unit.module, "ml_program.global"):
        Rewriter.erase_op(op)


def _loaded(memory: SSAValue, load: Operation) -> SSAValue:
    [type_] = load.result_types
    if not isinstance(type_, builtin.TensorType):
        return ir.value_before(load, "memref.load", [memory], type_)
    counts = {"operandSegmentSizes": ir.array("i32", [0, 0])}
    copy = ir.value_before(load, "memref.alloc", (), memory.type, counts)
    ir.insert_before(load, ir.create("memref.copy", [memory, copy]))
    flags = {"restrict": "unit", "writable": "unit"}
    return ir.value_before(load, "bufferization.to_tensor", [copy], type_, flags)


def _store(value: SSAValue, memory: SSAValue, place: Operation) -> None:
    if ir.is_tensor(value):
        name = "bufferization.materialize_in_destination"
        ir.insert_before(place, ir.create(name, [value, memory], (), {"writable": "unit"}))
    else:
        ir.insert_before(place, ir.create("memref.store", [value, memory]))
