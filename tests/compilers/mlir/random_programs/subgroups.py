"""Random kernels with emulated subgroups, matrices, views, branches and complex numbers."""

import contextlib

from tests.compilers.mlir.random_programs.drafting import listed
from tests.compilers.mlir.random_programs.kernel_draft import THREADS, Value, bits_of
from tests.compilers.mlir.random_programs.kernels import Kernels

_FOR_ANY_LANES = "op_integer", "op_view", "op_complex", "op_parallel", "op_branches", "op_messages"
_INHERITED = "op_integer", "op_if", "op_for", "op_while", "op_switch", "op_exchange", "op_transfer"


def make(seeds, wide):
    lanes = [2, 4, 16][seeds[0] // 100 % 3]
    batch = Subgroups(seeds, wide, lanes).batch()
    cluster = f"known_cluster_size = array<i32: {1 + seeds[0] // 100 % 2}, 1, 1>"
    text = batch.text.replace("attributes {", f"attributes {{{cluster}, ")
    return batch._replace(text=text, subgroup_size=lanes)


class Subgroups(Kernels):
    def __init__(self, seeds, wide, lanes):
        self.lanes = min(lanes, THREADS)  # How many a subgroup really has.
        super().__init__(seeds, wide)

    def write_program(self):
        names = [name for name in vars(Subgroups) if name.startswith("op_")] + [*_INHERITED]
        for _ in range(self.number(2, 4)):
            self.steps(1, self.pick(names))

    def steps(self, count, prefix="op_"):
        """An op of a whole subgroup has no meaning where only some lanes are."""
        for _ in range(count):
            super().steps(1, self.pick(_FOR_ANY_LANES) if prefix == "op_" else prefix)

    @contextlib.contextmanager
    def region(self, opening, arguments=(), repeats=False):
        """Only some lanes get here, so this sums over those."""
        with super().region(opening, arguments, repeats):
            if self.chance(0.6):
                a = self.value(self.pick([self.integer, "i32"]).replace("i64", "i32"), ())
                text = f"gpu.subgroup_reduce {self.kind_for('i')} {a} : ({a.type}) -> {a.type}"
                self.keep(a._replace(name=self.emit(text)))
            yield

    def op_exchange(self):
        if self.lanes >= 4 and not self.depth:
            super().op_exchange()

    def op_by_subgroup(self):
        """Whole subgroups make different numbers of steps, and shuffle in each."""
        start, own = self.value("i32", ()), Value(self.fresh(), "i32")
        result, other = Value(self.fresh(), "i32"), Value(self.fresh(), "i32")
        number, zero, one = self.emit("gpu.subgroup_id : index"), self.index(0), self.index(1)
        sizes = self.number(0, self.lanes - 1), self.lanes
        numbers = listed(self.constant("i32", (), x) for x in sizes)
        mode, valid = self.pick(["xor", "up", "down", "idx"]), Value(self.fresh(), "i1")
        self.lines += (
            f"{result} = scf.for {self.fresh()} = {zero} to {number} step {one} "
            f"iter_args({own} = {start}) -> i32 {{",
            f"{other}, {valid} = gpu.shuffle {mode} {own}, {numbers} : i32",
        )
        mixed = self.apply("arith.subi", self.select(valid, other, own), start)
        self.lines += f"scf.yield {mixed} : i32", "}"
        self.keep(result)

    def op_matrix(self):
        """Each subgroup takes its matrices from its first row, and logs the result there."""
        m, n, k = (self.number(1, 5) for _ in range(3))
        row = self.apply("arith.subi", Value("%row", "index"), self.emit("gpu.lane_id"))
        sign = self.pick("su")
        a, b, total = (
            f'!gpu.mma_matrix<{shape}, "{use}Op">'
            for use, shape in {
                "A": f"{m}x{k}x{sign}i8",
                "B": f"{k}x{n}x{sign}i8",
                "C": f"{m}x{n}xi32",
            }.items()
        )

        def loaded(rows, columns, element, type_):
            turned = self.chance()
            how = f"leadDimension = {rows if turned else columns} : index{', transpose' * turned}"
            place = f"%{element}[{row}, {self.index(self.number(0, 7))}]"
            return self.emit(
                f"gpu.subgroup_mma_load_matrix {place} {{{how}}} : !of_{element} -> {type_}"
            )

        given = loaded(m, k, "i8", a), loaded(k, n, "i8", b), loaded(m, n, "i32", total)
        result = self.emit(f"gpu.subgroup_mma_compute {listed(given)} : {a}, {b} -> {total}")
        kind, types = self.pick(["addi", "subi", "muli"]), f"({total}, {total}) -> {total}"
        result = self.emit(f"gpu.subgroup_mma_elementwise {kind} {result}, {given[2]} : {types}")
        place = f"%i32[{row}, {self.reserve('i32', m * n)}] {{leadDimension = {n} : index}}"
        self.lines.append(f"gpu.subgroup_mma_store_matrix {result}, {place} : {total}, !of_i32")

    def op_warp(self):
        part, lane = self.value("i32", (self.number(1, 3),)), self.emit("gpu.lane_id")
        whole = Value(self.fresh(), "i32", (part.shape[0] * self.lanes,))
        result, picks = part._replace(name=self.fresh()), [*range(whole.shape[0])]
        self.random.shuffle(picks)
        self.lines += (
            f"{result} = gpu.warp_execute_on_lane_0({lane})[{self.lanes}] "
            f"args({part} : {part.type}) -> ({part.type}) {{",
            f"^bb0({whole}: {whole.type}):",
        )
        mixed = self.emit(f"vector.shuffle {whole}, {whole} {picks} : {whole.type}, {whole.type}")
        self.lines += f"gpu.yield {mixed} : {whole.type}", "}"
        self.keep(result)

    def op_view(self):
        room, words = self.emit("memref.alloca() : memref<16xi8>"), self.value("i32", (4,))

        def view(element):
            type_ = f"memref<{128 // bits_of(element)}x{element}>"
            name = self.emit(f"memref.view {room}[{self.index(0)}][] : memref<16xi8> to {type_}")
            return f"{name}[{self.small_index(128 // bits_of(element))}] : {type_}"

        whole = self.emit(f"memref.view {room}[{self.index(0)}][] : memref<16xi8> to memref<4xi32>")
        self.lines.append(
            f"vector.store {words}, {whole}[{self.index(0)}] : memref<4xi32>, {words.type}"
        )
        written, read = (self.pick(["i8", "i16", "i32", *["i64"] * self.wide]) for _ in range(2))
        self.lines.append(f"memref.store {self.value(written, ())}, {view(written)}")
        self.keep(Value(self.emit(f"memref.load {view(read)}"), read))

    def op_dynamic_memory(self):
        """Each invocation reads what another one has written."""
        a, own = (
            self.value(self.pick(["i8", "i16", "i32", "f32"]), ()),
            self.emit("gpu.thread_id x"),
        )
        raw, typed = (
            f"memref<{x}, #gpu.address_space<workgroup>>" for x in ("?xi8", f"{THREADS}x{a.type}")
        )
        memory, shift = (
            self.emit(f"gpu.dynamic_shared_memory : {raw}"),
            self.index(4 * self.number(0, 9)),
        )
        view = self.emit(f"memref.view {memory}[{shift}][] : {raw} to {typed}")
        self.lines += f"memref.store {a}, {view}[{own}] : {typed}", "gpu.barrier"
        other = self.emit(f"memref.load {view}[{self.small_index(THREADS)}] : {typed}")
        self.lines.append("gpu.barrier")
        self.keep(a._replace(name=other))

    def op_cluster(self):
        name = self.pick(["id", "dim", "block_id", "dim_blocks"])
        self.record(Value(self.emit(f"gpu.cluster_{name} {self.pick('xxy')}"), "index"))

    def op_messages(self):
        """Neither may change a result."""
        a = self.value(self.integer, ())
        holds = self.compare("sle", self.apply("arith.minsi", a, self.value(a.element, ())), a)
        self.lines += (
            f'cf.assert {holds}, "a minimum is too large"',
            f'gpu.printf "", {a} : {a.type}',
        )

    def op_complex(self):
        real = self.pick(["f32", *["f64"] * self.wide])
        type_ = f"complex<{real}>"
        a, b = (
            self.emit(f"complex.create {listed(self.value(real, ()) for _ in 'ri')} : {type_}")
            for _ in range(2)
        )
        result = self.emit(f"complex.{self.pick(['add', 'sub'])} {a}, {b} : {type_}")
        result = self.emit(f"complex.{self.pick(['neg', 'conj'])} {result} : {type_}")
        self.keep(Value(self.emit(f"complex.{self.pick(['re', 'im'])} {result} : {type_}"), real))

    def op_parallel(self):
        start, end, zero, one = (
            self.value("i32", ()),
            self.small_index(9),
            self.index(0),
            self.index(1),
        )
        result, counter, a, b = (Value(self.fresh(), "i32") for _ in range(4))
        self.lines.append(
            f"{result} = scf.parallel ({counter}) = ({zero}) to ({end}) step ({one}) "
            f"init ({start}) -> i32 {{"
        )
        term = self.emit(f"memref.load %i32[%row, {counter}] : !of_i32")
        self.lines.append(f"scf.reduce({term} : i32) {{\n^bb0({a}: i32, {b}: i32):")
        both = self.apply(f"arith.{self.pick(['addi', 'muli', 'xori', 'minui'])}", a, b)
        self.lines += f"scf.reduce.return {both} : i32", "}", "}"
        self.keep(result)

    def op_branches(self):
        """A loop that is left from either of two places."""
        value, trips, early = self.value("i32", ()), self.small_index(4), self.value("i1", ())
        result, left, own, last = (Value(self.fresh(), x) for x in ("i32", "index", "i32", "i32"))
        self.lines += (
            f"{result} = scf.execute_region -> i32 {{",
            f"cf.br ^head({trips}, {value} : index, i32)",
            f"^head({left}: index, {own}: i32):",
        )
        more = self.compare("sgt", left, 0)
        self.lines += f"cf.cond_br {more}, ^body, ^end({own} : i32)", "^body:"
        following = (
            self.apply("arith.subi", left, self.index(1)),
            self.apply("arith.muli", own, value),
        )
        self.lines += (
            f"cf.cond_br {early}, ^end({following[1]} : i32),",
            f"^head({listed(following)} : index, i32)",
            f"^end({last}: i32):\nscf.yield {last} : i32\n}}",
        )
        self.keep(result)
