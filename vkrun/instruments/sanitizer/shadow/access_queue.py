"""An invocation's queue of accesses that have not yet been checked."""

from collections.abc import Callable

from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.spirv.generated_grammar import Op, StorageClass
from vkrun.spirv.words import Register, Word

# It takes a bit for each form that the entry may have, and the entry's two words.
CheckEntry = Callable[[int, Word, Word], None]


class AccessQueue:
    """Two private arrays, with one word of each entry in each. An empty entry starts with 0.

    Each access has a fixed position, so a driver writes it as cheaply as a register. A function's
    positions count from a base, which is constant too once the driver has inlined the call.
    """

    def __init__(self, code: CheckedCode, capacity: int, check: CheckEntry) -> None:
        self._code, self._check = code, check
        self.base, self._end, self._next = Register(code), Register(code), Register(code)
        array = code.declare(Op.TypeArray, code.uint, code.constant(capacity + 1))
        empty = code.declare(Op.ConstantNull, array)
        self._arrays = [code.variable(StorageClass.Private, array, *x) for x in ([empty], [])]
        self._drains: dict[int, int] = {}  # The function for each set of forms.

    def _entry(self, position: Word) -> list[int]:
        """Emit a pointer to each word of an entry."""
        code = self._code
        pointer = code.declare(Op.TypePointer, StorageClass.Private, code.uint)
        return [code.emit(Op.AccessChain, pointer, each, position.id) for each in self._arrays]

    def put(self, offset: int, *words: Word) -> None:
        """Emit code that sets the entry at an offset from the base."""
        position = self.base.value + offset
        for pointer, word in zip(self._entry(position), words, strict=True):
            self._code.add(Op.Store, pointer, word.id)
        self._end.store(position + 1)

    def drain(self, forms: int) -> None:
        """Emit code that checks every entry in turn, and leaves the queue empty."""
        code = self._code
        if not forms:
            return
        if forms not in self._drains:
            with code.new_function() as self._drains[forms]:
                self._next.store(0)
                with code.repeated_while(lambda: self._next.value < self._end.value):
                    pointers = self._entry(self._next.value)
                    first, second = (Word(code, code.emit_uint(Op.Load, x)) for x in pointers)
                    code.add(Op.Store, pointers[0], code.constant(0))
                    self._next.store(self._next.value + 1)
                    with code.only_if(first.differs(0)):
                        self._check(forms, first, second)
                self._end.store(0)
        code.call(self._drains[forms])
