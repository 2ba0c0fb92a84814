"""Random functions of linalg ops: on tensors, and on views of memrefs that may overlap.

Every array is a matrix of i32, so results are exact in any order of summation.
"""

import copy
from typing import NamedTuple

import numpy as np

from tests.compilers.mlir.helpers import shaped
from tests.compilers.mlir.random_programs.drafting import Batch, Draft, listed

_SIZES = [1, 2, 3, 4, 4, 5, 8, 9, 13, 16, 132]


def on_tensors(seeds, wide):
    return Tensors(seeds).batch()


def on_memrefs(seeds, wide):
    return Memrefs(seeds).batch()


def with_a_fault(seeds, wide):
    return Faulty(seeds).batch()._replace(failure="slice|cast|dimension|32 bits")


class Array(NamedTuple):
    name: str
    type: str
    shape: tuple
    cells: np.ndarray | None = None  # For a memref, a view that shows which memory it has.

    def __str__(self):
        return self.name


class Function(Draft):
    def __init__(self, seeds):
        super().__init__()
        self.parameters, self.returned = [], []
        self.given = []  # For each argument, a number, or an array and the part of it to pass.
        for seed in seeds:
            self.random.seed(seed)
            self.lines.append(f"// Program {seed}")
            self.pool, self.sizes = [], [self.pick(_SIZES) for _ in range(2)]
            self.steps(self.number(2, 4))
            self.finish()

    def finish(self):
        pass

    def batch(self):
        def arguments():
            given = copy.deepcopy(self.given)
            return [x if isinstance(x, int) else x[0][x[1]].reshape(x[2]) for x in given]

        types = listed(each.type for each in self.returned)
        last = f"return {listed(self.returned)} : {types}" if self.returned else "return"
        head = f"func.func @f({listed(self.parameters)}) -> ({types}) {{"
        results = tuple(np.full(each.shape, 99, np.int32) for each in self.returned)
        return Batch("\n".join([head, *self.lines, last, "}"]), arguments, results=results)

    def parameter(self, type_, given):
        self.parameters.append(f"{(name := self.fresh())}: {type_}")
        self.given.append(given)
        return name

    def contents(self, size):
        return np.random.default_rng(self.number(0, 999)).integers(-9, 9, size, np.int32)

    def known_late(self, number):
        """An index that the compiler may or may not know."""
        return self.parameter("index", number) if self.chance() else self.index(number)

    def from_memory(self, number):
        """An index that only the device knows."""
        type_ = f"{self.kind}<i32>"
        cell = self.parameter(type_, (np.array(number, np.int32), ..., ()))
        name = "tensor.extract" if self.kind == "tensor" else "memref.load"
        return self.emit(
            f"arith.index_cast {self.emit(f'{name} {cell}[] : {type_}')} : i32 to index"
        )

    def offset(self, number):
        return (self.from_memory if self.chance(0.2) else self.known_late)(number)

    def declared(self, shape):
        return ["?" if self.chance(0.3) else size for size in shape]

    def any_shape(self):
        return self.pick(self.sizes), self.pick(self.sizes)

    def recent(self):
        return self.pick(self.pool[-2:]) if self.pool else self.value(self.any_shape())

    def value(self, shape):
        earlier = [each for each in self.pool if each.shape == tuple(shape)]
        if earlier and self.chance(0.8):
            return self.pick(earlier)
        self.pool.append(self.argument(tuple(shape)))
        return self.pool[-1]

    def window(self, shape):
        """The offsets, sizes and strides of a slice."""
        strides = [self.pick([1, 1, 2, 3]) for _ in shape]
        sizes = [self.number(1, -(-n // step)) for n, step in zip(shape, strides, strict=True)]
        spans = zip(shape, sizes, strides, strict=True)
        return (
            [self.number(0, n - 1 - (size - 1) * step) for n, size, step in spans],
            sizes,
            strides,
        )

    def generic(self, target):
        """The text of an op that updates the target, and its inputs with their maps' results."""
        (rows, columns), depth = target.shape, self.pick(self.sizes)
        reduces = self.chance(0.35)
        choices = {
            "i, j": (rows, columns),
            "j, i": (columns, rows),
            "0, j": (1, columns),
            "i, 0": (rows, 1),
            f"{rows - 1} - i, j": (rows, columns),
            "i floordiv 2, j mod 3": (rows, max(columns, 3)),
        }
        if reduces:
            choices |= {"i, k": (rows, depth), "k, j": (depth, columns), "j, k": (columns, depth)}
            choices["i + k, j"] = rows + depth - 1, columns
        maps = [self.pick(["i, k", "k, j"] if reduces else ["i, j", *choices]), self.pick(choices)]
        inputs = [self.value(choices[each]) for each in maps]
        loops = "i, j, k" if reduces else "i, j"
        spelled = listed(f"affine_map<({loops}) -> ({each})>" for each in (*maps, "i, j"))
        kinds = listed(['"parallel"'] * 2 + ['"reduction"'] * reduces)
        combine = self.pick(["addi", "addi", "maxsi", "xori"])
        body = f"""^body(%a: i32, %b: i32, %old: i32):
          %at = linalg.index {self.number(0, 1 + reduces)} : index
          %place = arith.index_cast %at : index to i32
          %term = arith.{self.pick(["muli", "subi"])} %a, %b : i32
          %new = arith.{combine} %term, {"%old" if reduces or self.chance() else "%place"} : i32
          linalg.yield %new : i32"""
        text = (
            f"linalg.generic {{indexing_maps = [{spelled}], iterator_types = [{kinds}]}}\n"
            f"{_operands(inputs, target)} {{\n{body}\n}}"
        )
        return text, [(x, "" if reduces else each) for x, each in zip(inputs, maps, strict=True)]

    def named(self, target):
        """As `generic`, for an op with a name."""
        (rows, columns), depth = target.shape, self.pick(self.sizes)
        name, shapes = self.pick(
            [
                ("add", [target.shape] * 2),
                ("max", [target.shape] * 2),
                ("copy", [target.shape]),
                ("transpose", [(columns, rows)]),
                ("matmul", [(rows, depth), (depth, columns)]),
                ("conv_2d", [(rows + 1, columns + 2), (2, 3)]),
                ("fill", []),
            ]
        )
        inputs = [self.value(shape) for shape in shapes]
        if name == "transpose" and "?" in inputs[0].type + target.type:
            return self.named(target)  # MLIR wants the same sizes to be dynamic on both sides.
        scalar = Array(self.emit(f"arith.constant {self.number(-3, 3)} : i32"), "i32", ())
        text = f"linalg.{name} {_operands(inputs or [scalar], target)}"
        text += " permutation = [1, 0]" * (name == "transpose")
        return text, [(x, "i, j" if name in ("add", "max", "copy") else "") for x in inputs]


def _operands(inputs, target):
    types = listed(each.type for each in inputs)
    return f"ins({listed(inputs)} : {types}) outs({target} : {target.type})"


class Tensors(Function):
    kind = "tensor"

    def finish(self):
        self.returned += dict.fromkeys([self.pool[-1], self.pick(self.pool)])

    def argument(self, shape):
        type_ = shaped("tensor", self.declared(shape), "i32")
        given = self.contents(shape), ..., shape
        return Array(self.parameter(type_, given), type_, shape)

    def result(self, text, like):
        self.pool.append(like._replace(name=self.emit(text)))
        return self.pool[-1]

    def as_type(self, value, type_):
        text = f"tensor.cast {value} : {value.type} to {type_}"
        return value if value.type == type_ else Array(self.emit(text), type_, value.shape)

    def static(self, value):
        return self.as_type(value, shaped("tensor", value.shape, "i32"))

    def op_linalg(self, target=None):
        target = target or (self.recent() if self.chance() else self.value(self.any_shape()))
        text, _ = (self.generic if self.chance(0.6) else self.named)(target)
        return self.result(text + f" -> {target.type}" * ("transpose" not in text), target)

    def op_linalg_into_new(self):
        shape = self.recent().shape
        empty = Array("", shaped("tensor", ["?", shape[1]], "i32"), shape)
        name = self.emit(f"tensor.empty({self.known_late(shape[0])}) : {empty.type}")
        one = Array(self.emit("arith.constant 1 : i32"), "i32", ())
        fill = f"linalg.fill {_operands([one], empty._replace(name=name))} -> {empty.type}"
        self.op_linalg(self.result(fill, empty))

    def op_slice(self):
        whole = self.recent()
        offsets, sizes, strides = self.window(whole.shape)
        place = f"{whole}[{listed(map(self.offset, offsets))}] {sizes} {strides}"
        part = Array("", shaped("tensor", sizes, "i32"), tuple(sizes))
        part = self.result(f"tensor.extract_slice {place} : {whole.type} to {part.type}", part)
        part = self.op_linalg(part) if self.chance() else self.static(self.value(sizes))
        self.result(
            f"tensor.insert_slice {part} into {place} : {part.type} into {whole.type}", whole
        )

    def op_reshape(self):
        a = self.static(self.recent())
        (rows, columns), kind = a.shape, self.pick(["pad", "concat", "turn"])
        if kind == "pad":
            low = [self.number(-2, 2) for _ in "ij"]
            high = [
                max(self.pick([-x, self.number(-2, 2)]), 1 - n - x)
                for n, x in zip(a.shape, low, strict=True)
            ]
            shape, filler = np.add(low, high) + a.shape, self.emit("arith.constant -5 : i32")
            if self.chance(0.3):
                low, high = (f"[{listed(map(self.offset, each))}]" for each in (low, high))
            body = f"{{\n^body(%i: index, %j: index):\ntensor.yield {filler} : i32\n}}"
            text = f"tensor.pad {a} low{low} high{high} {body} : {a.type} to"
        elif kind == "concat":
            b = self.value((self.pick(self.sizes), columns))
            shape = rows + b.shape[0], columns
            parts = [a, b]
            if self.chance():
                parts.insert(self.number(0, 2), self.argument((0, columns)))
            text = f"tensor.concat dim(0) {listed(parts)} : ({listed(x.type for x in parts)}) ->"
        else:
            shape, flat = (columns, rows), f"tensor<{rows * columns}xi32>"
            row = self.emit(f"tensor.collapse_shape {a} [[0, 1]] : {a.type} into {flat}")
            text = (
                f"tensor.expand_shape {row} [[0, 1]] output_shape [{listed(shape)}] : {flat} into"
            )
        type_ = shaped("tensor", shape, "i32")
        self.result(f"{text} {type_}", Array("", type_, tuple(map(int, shape))))

    def op_element(self):
        a, b = self.recent(), self.value(self.any_shape())
        here, there = (
            listed(self.known_late(self.number(0, n - 1)) for n in x.shape) for x in (a, b)
        )
        element = self.emit(f"tensor.extract {b}[{there}] : {b.type}")
        self.result(f"tensor.insert {element} into {a}[{here}] : {a.type}", a)

    def op_masked_transfer(self):
        a = self.recent()
        b, shape = self.value(a.shape), [min(size, 4) for size in a.shape]
        vector, zero = shaped("vector", shape, "i32"), self.index(0)

        def rest():
            limits = listed(self.known_late(self.number(0, size)) for size in shape)
            mask = self.emit(f"vector.create_mask {limits} : {shaped('vector', shape, 'i1')}")
            return f", {mask}" * self.chance(0.7) + " {in_bounds = [true, true]}"

        padding = self.emit("arith.constant 77 : i32")
        text = f"vector.transfer_read {b}[{zero}, {zero}], {padding}{rest()} : {b.type}, {vector}"
        lanes = self.emit(text)
        self.result(
            f"vector.transfer_write {lanes}, {a}[{zero}, {zero}]{rest()} : {vector}, {a.type}", a
        )

    def op_control(self):
        a = self.recent()
        b, count = self.as_type(self.value(a.shape), a.type), self.known_late(self.number(0, 3))
        zero, one, types = self.index(0), self.index(1), f"{a.type}, {a.type}"
        name, n, x, y = (self.fresh() for _ in range(4))

        def body(opening, carried, first=""):
            self.lines.append(opening)
            outer, self.pool = self.pool, [*self.pool, *(a._replace(name=each) for each in carried)]
            choices = [*carried, self.op_linalg(self.pick(self.pool[-2:])).name]
            chosen = listed(self.random.sample(choices, 2))
            self.lines.append(f"scf.yield {first}{chosen} : {'index, ' * bool(first)}{types}\n}}")
            self.pool = outer

        kind = self.pick(["for", "if", "while"])
        if kind == "for":
            opening = f"scf.for {n} = {zero} to {count} step {one} iter_args({x} = {a}, {y} = {b})"
            body(f"{name}:2 = {opening} -> ({types}) {{", [x, y])
        elif kind == "if":
            condition = self.emit(f"arith.cmpi sgt, {count}, {one} : index")
            body(f"{name}:2 = scf.if {condition} -> ({types}) {{", [a.name, b.name])
            body("else {", [a.name, b.name])
        else:
            more, following, all_ = self.fresh(), self.fresh(), f"index, {types}"
            opening = f"""{self.fresh()}, {name}:2 = scf.while ({n} = {zero}, {x} = {a}, {y} = {b})
                : ({all_}) -> ({all_}) {{
              {more} = arith.cmpi slt, {n}, {count} : index
              scf.condition({more}) {n}, {x}, {y} : {all_}
            }} do {{
            ^body({n}: index, {x}: {a.type}, {y}: {a.type}):
              {following} = arith.addi {n}, {one} : index"""
            body(opening, [x, y], f"{following}, ")
        self.pool += [a._replace(name=f"{name}#{number}") for number in range(2)]


class Faulty(Tensors):
    """Its last result comes from a slice or a cast that does not suit the tensor."""

    def finish(self):
        whole = self.recent()
        self.pick([self.bad_cast, self.bad_slice, self.bad_slice, self.bad_slice_in_a_loop])(whole)
        self.returned.append(self.pool[-1])

    def unknown(self, value):
        """The same tensor, with sizes that no fold can find."""
        type_, given = "tensor<?x?xi32>", (self.contents(value.shape), ..., value.shape)
        other = Array(self.parameter(type_, given), type_, value.shape)
        operands = _operands([self.as_type(value, type_), other], other)
        return self.result(f"linalg.add {operands} -> {type_}", other) if self.chance() else other

    def bad_cast(self, whole):
        rows, columns = whole.shape
        shape = self.pick([(rows + 1, columns), (rows, columns + 2)])
        self.pool.append(self.static(self.unknown(whole)._replace(shape=shape)))
        self.op_linalg(self.pool[-1])

    def bad_slice(self, whole):
        (offsets, sizes, strides), axis = self.window(whole.shape), self.number(0, 1)
        past = whole.shape[axis] - (sizes[axis] - 1) * strides[axis]
        offsets[axis] = self.pick([-1, past, past + 1, 2**31 - 1])
        numbers = (
            self.pick([self.from_memory, lambda x: self.parameter("index", x)])(x) for x in offsets
        )
        place, part = (
            f"{whole}[{listed(numbers)}] {sizes} {strides}",
            self.static(self.value(sizes)),
        )
        if self.chance():
            self.result(f"tensor.extract_slice {place} : {whole.type} to {part.type}", part)
        else:
            self.result(
                f"tensor.insert_slice {part} into {place} : {part.type} into {whole.type}", whole
            )

    def bad_slice_in_a_loop(self, whole):
        row, (name, n, old) = (
            self.static(self.value((1, whole.shape[1]))),
            (self.fresh() for _ in range(3)),
        )
        count = self.pick([self.from_memory, self.known_late])(whole.shape[0] + 1)
        bounds = f"{n} = {self.index(0)} to {count} step {self.index(1)}"
        self.lines.append(
            f"{name} = scf.for {bounds} iter_args({old} = {whole}) -> {whole.type} {{"
        )
        place = f"{old}[{n}, 0] [1, {whole.shape[1]}] [1, 1]"
        new = self.emit(f"tensor.insert_slice {row} into {place} : {row.type} into {whole.type}")
        self.lines.append(f"scf.yield {new} : {whole.type}\n}}")
        self.pool.append(whole._replace(name=name))


class Memrefs(Function):
    kind = "memref"

    def argument(self, shape):
        """New memory, or a stretch of an earlier argument's."""
        size = shape[0] * shape[1]
        earlier = [x.cells.base for x in self.pool if x.cells.base.size >= size]
        memory = self.pick(earlier) if earlier and self.chance(0.4) else self.contents(size + 4)
        start = self.pick([0, 0, memory.size - size])
        element = self.pick(["i32"] * 5 + ["i32, affine_map<(i, j)[s] -> (i * s + j)>"])
        type_, part = shaped("memref", self.declared(shape), element), slice(start, start + size)
        name = self.parameter(type_, (memory, part, shape))
        return Array(name, type_, shape, memory[part].reshape(shape))

    def op_linalg(self):
        """One op must not read what it writes at another point, so such a choice is dropped."""
        for _ in range(3):
            target = self.recent() if self.chance() else self.value(self.any_shape())
            text, inputs = (self.generic if self.chance(0.6) else self.named)(target)
            if all(
                not np.shares_memory(x.cells, target.cells)
                or (
                    map_ == "i, j"
                    and x.cells.__array_interface__ == target.cells.__array_interface__
                )
                for x, map_ in inputs
            ):
                self.lines.append(text)

    def op_loop(self):
        bounds = self.index(0), self.known_late(self.number(0, 3)), self.index(1)
        self.lines.append("scf.for {} = {} to {} step {} {{".format(self.fresh(), *bounds))
        self.op_linalg()
        self.lines.append("}")

    def op_view(self):
        whole, loose = self.recent(), "strided<[?, ?], offset: ?>"
        offsets, sizes, strides = self.window(whole.shape)
        numbers = [
            f"[{listed(map(self.offset, offsets))}]",
            f"[{listed(map(self.known_late, strides))}]",
        ]
        place = "{0} {2} {1}".format(*numbers, sizes)
        type_ = shaped("memref", sizes, f"i32, {loose}")
        name = self.emit(f"memref.subview {whole}{place} : {whole.type} to {type_}")
        cells = whole.cells[offsets[0] :: strides[0], offsets[1] :: strides[1]]
        view = Array(name, type_, tuple(sizes), cells[: sizes[0], : sizes[1]])
        if self.chance(0.3):
            type_ = shaped("memref", sizes[::-1], f"i32, {loose}")
            name = self.emit(f"memref.transpose {view} (i, j) -> (j, i) : {view.type} to {type_}")
            view = Array(name, type_, view.shape[::-1], view.cells.T)
        self.pool.append(view)
        self.op_linalg()
