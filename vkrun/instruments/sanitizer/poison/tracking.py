"""Following poison through variables, phis and calls, up to the instructions that use it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from vkrun.instruments.sanitizer.checked_code import CheckedCode, Hooks, VisitedAccess
from vkrun.instruments.sanitizer.poison.reach import ValueFlow, contents_of, stored_by
from vkrun.instruments.sanitizer.poison.shadows import UNSET, PoisonWords, ValueShadows, union
from vkrun.instruments.sanitizer.scalars import ScalarNumbering
from vkrun.spirv.analysis.accesses import Located
from vkrun.spirv.analysis.flow import ControlFlow
from vkrun.spirv.generated_grammar import Op, StorageClass
from vkrun.spirv.module import Instruction
from vkrun.spirv.words import Word

_AGGREGATES = Op.TypeArray, Op.TypeStruct
# It takes a place, the poison that is used there, and whether that can have the bit `UNSET`.
OnUse = Callable[[Located, Word, bool], None]


class PoisonTracker(Hooks):
    """Keeps a shadow of each value that poison can reach, and reports each use of one.

    To use a value is to branch on it, to print it, to reach memory through it, or to store it
    anywhere but in a local variable. A shadow passes between blocks and functions in a private
    array, which the driver turns into registers.
    """

    def __init__(self, code: CheckedCode, sources: Mapping[int, int], on_use: OnUse) -> None:
        """Prepare to follow every `OpUndef`, and some results. Each is given with its poison."""
        self._code, self._on_use = code, on_use
        self._flow, self._scalars = ValueFlow(code), ScalarNumbering(code)
        self.shadows = ValueShadows(code, self._scalars)
        self._unset = self._flow.reached_from(x.result for x in code.module.find(Op.Undef))
        self._reached = self._flow.reached_from(sources) | self._unset
        self._arrays: dict[int, int] = {}  # By the node of the data flow.
        self._copied: PoisonWords | None = None  # What the current instruction has read.
        self._function = 0
        self._phis: dict[int, list[Instruction]] = defaultdict(list)  # By their blocks.
        self._outgoing: dict[int, list[tuple[int, int]]] = defaultdict(list)  # Phis and values.
        for each in code.module.find(Op.SpecConstantOp):
            if each.result in self._reached:
                operands = (x for x in each.parameters if x in self._reached)
                if each.operation == Op.Select:  # It drops one of its values.
                    condition, *values = each.parameters
                    operands = (
                        x for x in [condition, values[not code.analysis.constants.bits(condition)]]
                    )
                own = code.word(sources.get(each.result, 0))
                word = union(code, [own, *(word for x in operands for word in self.shadows.of(x))])
                self.shadows.known[each.result] = [word] * self._scalars.count(each.result_type)
        for function in code.places if self._reached else ():
            for label, block in ControlFlow(code.module, function).blocks.items():
                for phi in (x for x in block if x.opcode == Op.Phi and x.result in self._reached):
                    self._phis[label].append(phi)
                    for value, predecessor in phi.incoming:
                        self._outgoing[predecessor].append((phi.result, value))

    def at_function(self, function: int) -> None:
        self._function = function
        self._receive(x for x in self._flow.parameters_of(function) if x in self._reached)
        for each in self._code.module.functions[function]:  # An earlier call may have left poison.
            if (
                each.opcode == Op.Variable
                and each.initializer
                and contents_of(each.result) in self._reached
            ):
                self._write(contents_of(each.result), self.shadows.of(each.initializer))

    def at_block(self, label: int) -> None:
        self._receive(phi.result for phi in self._phis.get(label, ()))

    def at_exit(self, label: int, place: Located) -> None:
        instruction = place.instruction
        for phi, value in self._outgoing.get(label, ()):
            self._write(phi, self.shadows.of(value))
        if instruction.opcode in (Op.BranchConditional, Op.Switch):
            self._use(place, instruction.operands[0])
        elif instruction.opcode == Op.ReturnValue and self._function in self._reached:
            self._write(self._function, self.shadows.of(instruction.value))

    def at_access(self, visit: VisitedAccess) -> None:
        access, instruction = visit.access, visit.access.instruction
        root = self._flow.local_root(access)
        if not root or (node := contents_of(root)) not in self._reached:
            if self._copied and access.writes and not root:
                self._use_shadow(Located(instruction, access.source, []), self._copied, False)
            return
        first, count = self._scalars.first_of(visit), self._scalars.behind(access.pointer)
        if not access.writes:
            self._copied = self._read(node, count, first)
        elif value := stored_by(instruction):
            self._write(node, self.shadows.of(value), first)
        else:
            self._write(node, self._copied or [self._code.word(0)] * count, first)

    def before(self, place: Located) -> None:
        instruction, copied, self._copied = place.instruction, self._copied, None
        if copied and instruction.opcode == Op.Load:
            self.shadows.known[instruction.result] = copied
        if instruction.opcode == Op.FunctionCall:
            self._pass_arguments(instruction)
        elif instruction.opcode == Op.ExtInst:
            for value in (
                instruction.arguments if instruction.set in self._code.message_sets else ()
            ):
                self._use(place, value)
        elif place.accesses:
            stays_local = instruction.opcode == Op.Store and self._flow.local_root(
                place.accesses[0]
            )
            for value in [instruction.pointer] if stays_local else instruction.used_ids:
                self._use(place, value)

    def after(self, place: Located) -> None:
        instruction = place.instruction
        if instruction.opcode == Op.FunctionCall:
            self._take_results(instruction)
        elif instruction.result in self._reached and instruction.opcode not in (Op.Load, Op.Undef):
            self.shadows.known[instruction.result] = self.shadows.of_result(instruction)

    def _use(self, place: Located, value: int) -> None:
        if value in self._reached:
            shadow = self.shadows.of(value)
            may_be_unset = value in self._unset
            if may_be_unset and self._code.module.type_of(value).opcode in _AGGREGATES:
                # Passing on an array or a struct of which a part is set is common, and harmless.
                all_unset = functools.reduce(Word.__and__, shadow, self._code.word(UNSET))
                shadow = [all_unset, *(word & ~UNSET for word in shadow)]
            self._use_shadow(place, shadow, may_be_unset)

    def _use_shadow(self, place: Located, shadow: PoisonWords, may_be_unset: bool) -> None:
        if (poison := union(self._code, shadow)).known != 0:
            self._on_use(place, poison, may_be_unset)

    def _pass_arguments(self, call: Instruction) -> None:
        for argument, parameter, is_local in self._flow.arguments_of(call):
            if parameter in self._reached:
                self._write(parameter, self.shadows.of(argument))
            elif is_local and contents_of(parameter) in self._reached:
                count = self._scalars.behind(argument)
                node, first = self._place_of(argument)
                self._write(contents_of(parameter), self._read(node, count, first))

    def _take_results(self, call: Instruction) -> None:
        if call.function in self._reached:
            count = self._scalars.count(call.result_type)
            self.shadows.known[call.result] = self._read(call.function, count)
        for argument, parameter, is_local in self._flow.arguments_of(call):
            if is_local and contents_of(parameter) in self._reached:
                shadow = self._read(contents_of(parameter), self._scalars.behind(argument))
                node, first = self._place_of(argument)
                self._write(node, shadow, first)

    def _place_of(self, pointer: int) -> tuple[int, Word]:
        """Return the node of the variable that a pointer leads into, and emit its first scalar."""
        code, path = self._code, self._code.analysis.pointers.from_root(pointer)
        indices = [
            Word(code, code.as_uint(x.id)).at_most((x.length or 1) - 1) for x in path.subscripts
        ]
        return contents_of(path.variable), self._scalars.first_along(path, indices)

    def _receive(self, values: Iterable[int]) -> None:
        for value in values:
            count = self._scalars.count(self._code.module.define(value).result_type)
            self.shadows.known[value] = self._read(value, count)

    def _read(self, node: int, count: int, first: Word | int = 0) -> PoisonWords:
        code, start = self._code, self._code.word(first)
        return [
            Word(code, code.emit_uint(Op.Load, self._word(node, start + n))) for n in range(count)
        ]

    def _write(self, node: int, shadow: PoisonWords, first: Word | int = 0) -> None:
        for offset, word in enumerate(shadow):
            self._code.add(Op.Store, self._word(node, self._code.word(first) + offset), word.id)

    def _word(self, node: int, position: Word) -> int:
        """Emit a pointer to one word of a node's array."""
        code = self._code
        if node not in self._arrays:
            kind = code.module.pointee(-node) if node < 0 else code.module.define(node).result_type
            length = code.constant(max(self._scalars.count(kind), 1))
            array = code.declare(Op.TypeArray, code.uint, length)
            empty = code.declare(Op.ConstantNull, array)
            self._arrays[node] = code.variable(StorageClass.Private, array, empty)
        pointer = code.declare(Op.TypePointer, StorageClass.Private, code.uint)
        return code.emit(Op.AccessChain, pointer, self._arrays[node], position.id)
