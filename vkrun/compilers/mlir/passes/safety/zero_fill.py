"""Zeroing the memory that a function may read before it has written it.

MLIR leaves the elements of a `tensor.empty` and of a `memref.alloc` undefined. Temporaries are kept
between calls, so those elements would be the data of an earlier call. Each allocation is therefore
filled with zeros, unless it is provably overwritten first.
"""

from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Block, Operation
from xdsl.rewriter import InsertPoint, Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis import undefined_reads
from vkrun.compilers.mlir.ir.writer import listed
from vkrun.compilers.mlir.passes.manager import CompilationUnit

_EMPTY_TENSORS = "tensor.empty", "bufferization.alloc_tensor"
_ALLOCATIONS = "memref.alloc", "memref.alloca", "gpu.alloc"
# Inside these, uninitialised memory is the kernel's own fault, which the sanitizer finds.
_KERNELS = "gpu.launch", "gpu.module", "scf.parallel", "scf.forall", "affine.parallel"


def zero_temporaries(unit: CompilationUnit) -> None:
    """Zero the memrefs that may be read first. Those of a host program are its own to manage."""
    for op in _temporaries(unit.module):
        if not undefined_reads.is_overwritten_first(op):
            _fill_with_zeros(op)


def zero_empty_tensors(unit: CompilationUnit) -> None:
    """Zero the tensors that may be read first, and warn of each linalg op that plainly does so."""
    for op in _empty_tensors(unit.module):
        if undefined_reads.may_be_read(op.results[0]):
            unit.warnings += (
                f"{ir.where(use.operation)}: this op reads a tensor.empty. vkrun gives it zeros, "
                "but MLIR leaves its elements undefined: fill it first"
                for use in op.results[0].uses
                if undefined_reads.is_read_by_body(use)
            )
            _fill_with_zeros(op)


def zero_all_allocations(unit: CompilationUnit) -> None:
    """Zero every tensor and memref with no proof, so that the reference can judge the proofs."""
    for op in [*_temporaries(unit.module), *_empty_tensors(unit.module)]:
        _fill_with_zeros(op)


def _empty_tensors(module: Operation) -> list[Operation]:
    found = ir.find(module, *_EMPTY_TENSORS)
    return [op for op in found if _has_elements(op) and not any(map(ir.is_tensor, op.operands))]


def _temporaries(module: Operation) -> list[Operation]:
    """Return the allocations outside kernels, and outside the functions that only kernels call."""
    kernels = ir.find(module, *_KERNELS, "linalg.generic")
    inside = {op for kernel in kernels for op in ir.reached(kernel)}
    calls = [op for op in ir.find(module, "func.call") if op not in inside]
    inside -= {op for call in calls for op in ir.reached(call)}
    inside |= {op for kernel in kernels for op in kernel.walk()}
    return [op for op in ir.find(module, *_ALLOCATIONS) if _has_elements(op) and op not in inside]


def _has_elements(op: Operation) -> bool:
    return 0 not in ir.shape_of(op.results[0].type)


def _fill_with_zeros(allocation: Operation) -> None:
    array: Any = allocation.results[0]
    item, rank, uses = array.type.element_type, len(ir.shape_of(array.type)), [*array.uses]
    zero = "0.0" if ir.is_float(element := ir.element_of(item)) else "0"
    name, value = "arith.constant", f"{zero} : {element}"
    if isinstance(item, builtin.ComplexType):
        name, value = "complex.constant", f"[{value}, {value}]"
    elif isinstance(item, builtin.VectorType):
        value = f"dense<{zero}> : {item}"
    place = allocation.location
    constant = ir.create(name, (), [item], {"value": value}, location=place)
    body = Block([constant, ir.create("linalg.yield", constant.results)], arg_types=[item])
    loops = listed([f"d{axis}" for axis in range(rank)])
    attributes = {
        "indexing_maps": f"[affine_map<({loops}) -> ({loops})>]",
        "iterator_types": f"[{listed(['#linalg.iterator_type<parallel>'] * rank)}]",
        "operandSegmentSizes": "array<i32: 0, 1>",
    }
    results = [array.type] * ir.is_tensor(array)
    fill = ir.create("linalg.generic", [array], results, attributes, [body], place)
    Rewriter.insert_op(fill, InsertPoint.after(allocation))
    for use in uses if results else ():
        use.operation.operands[use.index] = fill.results[0]
