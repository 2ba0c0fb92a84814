"""Random kernels: arithmetic, with control flow, memory and exchanges that depend on the data."""

import contextlib

from tests.compilers.mlir.random_programs.arithmetic import Arithmetic
from tests.compilers.mlir.random_programs.drafting import listed
from tests.compilers.mlir.random_programs.kernel_draft import INPUTS, Value, is_float

_KINDS = ["add", "mul", "and", "or", "xor", "minsi", "minui", "maxsi", "maxui"]
_ATOMICS = ["addi", "muli", "andi", "ori", "xori", "mins", "minu", "maxs", "maxu", "assign"]
_TILE = 4, 6


def make(seeds, wide):
    return Kernels(seeds, wide).batch()


class Kernels(Arithmetic):
    def any_element(self):
        return self.pick([self.integer, self.float])

    def kind_for(self, element):
        """Only those for which the order of the terms does not matter."""
        return self.pick(["minimumf", "maximumf"] if is_float(element) else _KINDS)

    def carried(self):
        elements = [self.integer, self.integer, self.float, "index"]
        return [self.value(self.pick(elements)) for _ in range(self.number(1, 3))]

    @contextlib.contextmanager
    def region(self, opening, arguments=(), repeats=False):
        """A loop logs only its last step, so it makes no floats: a denormal would go unseen."""
        self.lines.append(opening)
        outer, self.pool = self.pool, [*self.pool, *arguments]
        self.depth += 1
        if repeats or self.depth > 1 or self.chance():
            self.steps(self.number(0, 2), "op_integer")
            if self.depth < 2 and self.chance(0.4):
                self.pick([self.op_if, self.op_for, self.op_while])()
        else:
            self.steps(self.number(0, 2))
        yield
        self.depth -= 1
        self.pool = outer
        self.lines.append("}")

    def hand_on(self, like, terminator="scf.yield", first=()):
        values = [*first, *(self.value(each.element) for each in like)]
        self.lines.append(f"{terminator} {listed(values)} : {_types(values)}")

    def renamed(self, values):
        return [each._replace(name=self.fresh()) for each in values]

    def op_if(self):
        results, condition = self.renamed(self.carried()), self.value("i1", ())
        for opening in (
            f"{listed(results)} = scf.if {condition} -> ({_types(results)}) {{",
            "else {",
        ):
            with self.region(opening):
                self.hand_on(results)
        for each in results:
            self.keep(each)

    def op_switch(self):
        results, selector = self.renamed(self.carried()), self.small_index(4)
        self.lines.append(f"{listed(results)} = scf.index_switch {selector} -> {_types(results)}")
        for opening in ("case 2 {", "case 0 {", "default {"):
            with self.region(opening):
                self.hand_on(results)
        for each in results:
            self.keep(each)

    def op_for(self):
        """Its bounds lie anywhere in the counter's type, short of where a step would overflow."""
        bits, unsigned = self.pick([8, 16, 32]), self.chance(0.3)
        element, step = f"i{bits}", self.pick([1, 2, 3, 1 << bits - 3])
        first = self.number(0, (1 << bits) - 1 - 6 * step) - (not unsigned) * (1 << bits - 1)
        lower = self.constant(element, (), first)
        upper = self.constant(element, (), first + self.number(0, 5 * step))
        stride = self.constant(element, (), step)
        if self.chance():
            trips = self.cast("index_cast", self.small_index(5), element)
            upper = self.apply("arith.addi", lower, self.apply("arith.muli", trips, stride))
        initial, counter = self.carried(), Value(self.fresh(), element)
        results, inner = self.renamed(initial), self.renamed(initial)
        opening = (
            f"{listed(results)} = scf.for {'unsigned ' * unsigned}{counter} = {lower} to {upper} "
            f"step {stride} iter_args({_bound(inner, initial)}) -> ({_types(inner)}) : {element} {{"
        )
        with self.region(opening, [counter, *inner], repeats=True):
            self.hand_on(results)
        for each in results:
            self.keep(each)

    def op_while(self):
        trips = self.small_index(4)
        initial, leaving = [Value(self.index(0), "index"), *self.carried()], self.carried()
        before, after = self.renamed(initial), self.renamed([trips, *leaving])
        results = self.renamed(after)
        opening = (
            f"{listed(results)} = scf.while ({_bound(before, initial)}) "
            f": ({_types(before)}) -> ({_types(after)}) {{"
        )
        with self.region(opening, before[1:], repeats=True):
            more = self.compare("slt", before[0], trips)
            self.hand_on(leaving, f"scf.condition({more})", before[:1])
        typed = listed(f"{each}: {each.type}" for each in after)
        with self.region(f"do {{\n^body({typed}):", after[1:], repeats=True):
            self.hand_on(initial[1:], first=[self.apply("arith.addi", after[0], self.index(1))])
        for each in results[1:]:
            self.keep(each)

    def op_running_index(self):
        """A loop over indices, whose counter or whose total may well pass 32 bits."""
        first, step = self.value("index", ()), self.index(self.pick([1, 4, 2**20, 2**30, 2**33]))
        first = self.apply("arith.shrsi", first, self.index(2))  # So that no step overflows.
        span = self.apply("arith.muli", self.small_index(5), step)
        start, term = self.value("index", ()), self.value("index", ())
        counter, total, result = self.renamed([start] * 3)
        bounds = f"{counter} = {first} to {self.apply('arith.addi', first, span)} step {step}"
        self.lines.append(f"{result} = scf.for {bounds} iter_args({total} = {start}) -> index {{")
        name = self.pick(["addi", "addi", "subi", "muli", "maxsi"])
        new = self.apply(f"arith.{name}", total, self.pick([counter, term]))
        self.lines.append(f"scf.yield {new} : index\n}}")
        self.keep(result)

    def mask(self, shape):
        if self.chance():
            return self.value("i1", shape)
        limits = [self.apply("arith.subi", self.small_index(n + 3), self.index(1)) for n in shape]
        mask = Value("", "i1", shape)
        return mask._replace(name=self.emit(f"vector.create_mask {listed(limits)} : {mask.type}"))

    def tile(self, element, start):
        """A small matrix in the invocation's row, from a column on."""
        (rows, columns), flat = _TILE, f"memref<24x{element}, strided<[1], offset: ?>>"
        type_ = f"memref<{rows}x{columns}x{element}, strided<[{columns}, 1], offset: ?>>"
        row = self.emit(
            f"memref.subview %{element}[%row, {start}] [1, 24] [1, 1] : !of_{element} to {flat}"
        )
        shape = f"output_shape [{rows}, {columns}]"
        return self.emit(f"memref.expand_shape {row} [[0, 1]] {shape} : {flat} into {type_}"), type_

    def op_transfer(self):
        element, axes = self.any_element(), self.pick([[1], [1], [0], [0, 1], [1, 0]])
        shape = tuple(self.number(1, 4 // len(axes) + 1) for _ in axes)
        at = listed(self.small_index(size) for size in _TILE)
        in_memory = tuple(shape[axes.index(axis)] for axis in sorted(axes))
        mask = f", {self.mask(in_memory)}" if self.chance() else ""
        results = listed(f"d{axis}" for axis in axes)
        rest = f"{mask} {{permutation_map = affine_map<(d0, d1) -> ({results})>}}"
        if self.chance():
            (tile, type_), padding = self.tile(element, self.number(0, 8)), self.value(element, ())
            value = Value("", element, shape)
            text = f"vector.transfer_read {tile}[{at}], {padding}{rest} : {type_}, {value.type}"
            self.keep(value._replace(name=self.emit(text)))
        else:
            value, (tile, type_) = (
                self.value(element, shape),
                self.tile(element, self.reserve(element, 24)),
            )
            self.lines.append(
                f"vector.transfer_write {value}, {tile}[{at}]{rest} : {value.type}, {type_}"
            )

    def op_masked_access(self):
        element, shape = self.any_element(), (self.number(1, 5),)
        value, mask, offsets, types = self.value(element, shape), self.mask(shape), "", ""
        reads, writes = self.pick(
            [("maskedload", "maskedstore"), ("expandload", "compressstore"), ("gather", "scatter")]
        )
        if reads == "gather":
            steps = self.apply(
                "arith.andi", self.value("i32", shape), self.constant("i32", shape, 7)
            )
            offsets, types = f"[{steps}]", f"{steps.type}, "
        rest = f"{offsets}, {mask}, {value} : !of_{element}, {types}{mask.type}, {value.type}"
        start = self.small_index(INPUTS - 8)
        text = f"vector.{reads} %{element}[%row, {start}]{rest} into {value.type}"
        self.keep(value._replace(name=self.emit(text)))
        self.lines.append(f"vector.{writes} %{element}[%row, {self.reserve(element, 8)}]{rest}")

    def op_lanes(self):
        a = self.value(
            self.any_element(), self.shape if len(self.shape) == 1 else (self.number(1, 6),)
        )
        [size], scalar = a.shape, Value("", a.element)
        text = f"vector.reduction <{self.kind_for(a.element)}>, {a} : {a.type} into {a.element}"
        self.keep(scalar._replace(name=self.emit(text)))
        text = f"vector.extract {a}[{self.small_index(size)}] : {a.element} from {a.type}"
        self.keep(lane := scalar._replace(name=self.emit(text)))
        b = self.value(a.element, a.shape)
        text = f"vector.insert {lane}, {b}[{self.small_index(size)}] : {a.element} into {a.type}"
        self.keep(b := a._replace(name=self.emit(text)))
        picks = [self.number(0, 2 * size - 1) for _ in range(size)]
        self.keep(
            a._replace(name=self.emit(f"vector.shuffle {a}, {b} {picks} : {a.type}, {a.type}"))
        )

    def op_atomic(self):
        """On a cell of the invocation's own, whose neighbours in a packed word are in use too."""
        element = self.pick(["i8", "i16", "i32", self.float])
        kinds = ["assign", "maximumf", "minimumf"] if is_float(element) else _ATOMICS
        place = f"%{element}[%row, {self.reserve(element, 1)}] : ({element}, !of_{element})"
        for _ in range(2 * (element != "f64")):
            text = f"memref.atomic_rmw {self.pick(kinds)} {self.value(element, ())}, {place}"
            self.keep(Value(self.emit(f"{text} -> {element}"), element))

    def op_exchange(self):
        if self.depth:
            return
        a = self.value(self.pick(["i32", "f32", "f16", "i8", "i16"]), ())
        kind, (offset, width) = self.kind_for(a.element), (self.number(0, 3), 4)
        self.keep(
            a._replace(
                name=self.emit(f"gpu.all_reduce {kind} {a} uniform {{}} : ({a.type}) -> {a.type}")
            )
        )
        cluster = self.pick(["", "cluster(size = 2)", "cluster(size = 2, stride = 2)"])
        text = f"gpu.subgroup_reduce {kind} {a} {cluster} : ({a.type}) -> {a.type}"
        self.keep(a._replace(name=self.emit(text)))
        numbers = listed(self.constant("i32", (), x) for x in (offset, width))
        other, valid = a._replace(name=self.fresh()), Value(self.fresh(), "i1")
        mode = self.pick(["xor", "up", "down", "idx"])
        self.lines.append(f"{other}, {valid} = gpu.shuffle {mode} {a}, {numbers} : {a.type}")
        self.keep(self.select(valid, other, a))


def _types(values):
    return listed(each.type for each in values)


def _bound(names, values):
    return listed(f"{name} = {value}" for name, value in zip(names, values, strict=True))
