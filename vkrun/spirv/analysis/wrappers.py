"""The structs that Slang wraps around arrays and matrices in buffers, which users never wrote."""

from vkrun.spirv.interface import Array, Struct, Type

WRAPPER_PREFIXES = "_Array_", "_MatrixStorage_"  # How Slang starts the names of those structs.


def without_wrappers(block: Struct) -> Struct:
    """Return the block as its source declares it. Every number stays where it is in memory."""
    return block._replace(members=tuple(x._replace(type=_bare(x.type)) for x in block.members))


def _bare(layout: Type) -> Type:
    if isinstance(layout, Array):
        return layout._replace(element=_bare(layout.element))
    if not isinstance(layout, Struct):
        return layout
    name, layout = layout.name or "", without_wrappers(layout)
    if layout.keys != ["data"] or not name.startswith(WRAPPER_PREFIXES):
        return layout
    inner = layout.members[0].type
    if name.startswith("_MatrixStorage_") and "ColMajor" in name and isinstance(inner, Array):
        column = inner.element
        if isinstance(column, Array):  # The source's first subscript is the row, as for any matrix.
            row_size = inner.size - column.size + column.stride
            row = Array(column.element, inner.length, inner.stride, row_size)
            return Array(row, column.length, column.stride, inner.size)
    return inner
