"""Random vector programs: each op, with its NumPy meaning beside it."""

import itertools

import numpy as np

from tests.compilers.mlir.random_programs.drafting import listed
from tests.compilers.mlir.random_programs.numpy_writer import MEMORY, Writer


class Program(Writer):
    def op_elementwise(self):
        a = self.any()
        b = self.value(a.array.shape)
        name, function = self.pick([("add", np.add), ("sub", np.subtract), ("mul", np.multiply)])
        text = f"arith.{name}{self.suffix} {a.name}, {b.name} : {self.type(a)}"
        self.result(text, function(a.array, b.array))

    def op_select(self):
        a = self.any()
        b, (mask, on, type_) = self.value(a.array.shape), self.mask(a.array.shape)
        text = f"arith.select {mask}, {a.name}, {b.name} : {type_}, {self.type(a)}"
        self.result(text, np.where(on, a.array, b.array))

    def reshaped(self, op, a, array):
        self.result(f"vector.{op} : {self.type(a)} to {self.type(array)}", array)

    def op_transpose(self):
        a = self.any()
        axes = self.random.permutation(a.array.ndim).tolist()
        self.reshaped(f"transpose {a.name}, {axes}", a, a.array.transpose(axes))

    def op_broadcast(self):
        shape = self.shape()
        a = self.value([self.pick([1, size]) for size in shape[self.number(0, len(shape)) :]])
        self.reshaped(f"broadcast {a.name}", a, np.broadcast_to(a.array, shape))

    def op_shape_cast(self):
        a = self.any()
        rows = self.pick([n for n in range(1, a.array.size + 1) if a.array.size % n == 0])
        self.reshaped(f"shape_cast {a.name}", a, a.array.reshape(rows, -1))

    def op_shuffle(self):
        a = self.any()
        b = self.value((self.number(1, 5), *a.array.shape[1:]))
        rows = np.concatenate([a.array, b.array])
        picks = self.random.integers(0, len(rows), self.number(1, 6)).tolist()
        self.result(
            f"vector.shuffle {a.name}, {b.name} {picks} : {self.type(a)}, {self.type(b)}",
            rows[picks],
        )

    def op_interleave(self):
        a = self.any()
        b = self.value(a.array.shape)
        array = np.stack([a.array, b.array], -1).reshape(*a.array.shape[:-1], -1)
        both = self.result(
            f"vector.interleave {a.name}, {b.name} : {self.type(a)} -> {self.type(array)}", array
        )
        name = next(self.names)
        self.lines.append(
            f"{name}:2 = vector.deinterleave {both.name} : {self.type(both)} -> {self.type(a)}"
        )
        self.logged(f"{name}#1", b.array)

    def op_slices(self):
        a = self.any()
        sizes = [self.number(1, size) for size in a.array.shape]
        offsets = [
            self.number(0, whole - size) for whole, size in zip(a.array.shape, sizes, strict=True)
        ]
        window = tuple(map(slice, offsets, np.add(offsets, sizes)))
        place = f"offsets = {offsets}, strides = {[1] * len(sizes)}"
        self.reshaped(
            f"extract_strided_slice {a.name} {{{place}, sizes = {sizes}}}", a, a.array[window]
        )
        b, array = self.value(sizes), a.array.copy()
        array[window] = b.array
        self.result(
            f"vector.insert_strided_slice {b.name}, {a.name} {{{place}}} "
            f": {self.type(b)} into {self.type(a)}",
            array,
        )

    def op_extract_and_insert(self):
        a = self.any()
        at = tuple(self.number(0, size - 1) for size in a.array.shape[: self.number(1, 3)])
        place = listed(self.index(each) if self.number(0, 2) else each for each in at)
        self.result(
            f"vector.extract {a.name}[{place}] : {self.type(a.array[at])} from {self.type(a)}",
            a.array[at],
        )
        b, array = self.value(a.array[at].shape), a.array.copy()
        array[at] = b.array
        self.result(
            f"vector.insert {b.name}, {a.name}[{place}] : {self.type(b)} into {self.type(a)}", array
        )

    def op_elements(self):
        a, shape, name = self.any(), self.shape(), next(self.names)
        self.lines.append(f"{name}:{a.array.size} = vector.to_elements {a.name} : {self.type(a)}")
        picks = self.random.integers(0, a.array.size, shape)
        elements = listed(f"{name}#{each}" for each in picks.flat)
        self.result(
            f"vector.from_elements {elements} : {self.vector(shape)}", a.array.ravel()[picks]
        )

    def maybe_masked(self, shape, text, result):
        """The op's text, with or without a `vector.mask` around it, and the lanes that count."""
        if self.number(0, 1):
            return text, np.ones(shape, bool)
        mask, on, type_ = self.mask(shape)
        return f"vector.mask {mask} {{ {text} }} : {type_} -> {result}", on

    def op_reduction(self):
        a, (kind, function) = self.any(), self.kind()
        axes = sorted(self.random.permutation(a.array.ndim)[: self.number(1, 3)].tolist())
        start = self.value(np.delete(a.array.shape, axes).tolist())
        operands = f"<{kind}>, {a.name}, {start.name}"
        text = f"vector.multi_reduction {operands} {axes} : {self.type(a)} to {self.type(start)}"
        if a.array.ndim == 1:
            text = f"vector.reduction {operands} : {self.type(a)} into {self.element}"
        text, on = self.maybe_masked(a.array.shape, text, self.type(start))
        neutral = {np.add: 0, np.minimum: 1 << 40, np.maximum: -1 << 40}[function]
        total = function(start.array, function.reduce(np.where(on, a.array, neutral), tuple(axes)))
        self.result(text, total, np.abs(a.array).sum(tuple(axes)))

    def op_scan(self):
        a, (kind, function), name = self.any(), self.kind(), next(self.names)
        axis, inclusive = self.number(0, a.array.ndim - 1), self.number(0, 1)
        rest = np.delete(a.array.shape, axis).tolist()
        start, rest_type = self.value(rest), self.vector(rest)
        first = self.emit(f"vector.broadcast {start.name} : {self.type(start)} to {rest_type}")
        options = f"inclusive = {str(bool(inclusive)).lower()}, reduction_dim = {axis} : i64"
        self.lines.append(
            f"{name}:2 = vector.scan <{kind}>, {a.name}, {first} {{{options}}} "
            f": {self.type(a)}, {rest_type}"
        )
        rows = np.moveaxis(a.array, axis, 0)
        rows = rows if inclusive else np.concatenate([start.array[None], rows[:-1]])
        self.logged(f"{name}#0", np.moveaxis(function.accumulate(rows), 0, axis))

    def op_contract(self):
        forms = ["k,k,", "mk,k,m", "mk,kn,mn", "km,nk,nm", "bmk,bkn,bmn", "mkl,lk,m", "kl,lk,"]
        terms = self.pick(forms).split(",")
        sizes = {loop: self.number(1, 5) for loop in sorted(set("".join(terms)))}
        a, b, start = (self.value([sizes[loop] for loop in term]) for term in terms)
        maps = listed(f"affine_map<({listed(sizes)}) -> ({listed(term)})>" for term in terms)
        kinds = listed('"parallel"' if loop in terms[2] else '"reduction"' for loop in sizes)
        text = (
            f"vector.contract {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
            f"{a.name}, {b.name}, {start.name} "
            f": {self.type(a)}, {self.type(b)} into {self.type(start)}"
        )
        text, on = self.maybe_masked(tuple(sizes.values()), text, self.type(start))
        form = f"{terms[0]},{terms[1]},{''.join(sizes)}->{terms[2]}"
        bound = np.einsum(form, abs(a.array), abs(b.array), on) + abs(start.array)
        self.result(text, start.array + np.einsum(form, a.array, b.array, on), bound)

    def op_outerproduct(self):
        a, b, (kind, function) = (
            self.value([self.number(1, 5)]),
            self.value(self.shape(1)),
            self.kind(),
        )
        product = np.outer(a.array, b.array)
        start = self.value(product.shape)
        operands = f"{a.name}, {b.name}, {start.name} {{kind = #vector.kind<{kind}>}}"
        text = f"vector.outerproduct {operands} : {self.type(a)}, {self.type(b)}"
        self.result(text, function(start.array, product), abs(product))

    def transfer(self, shape, may_broadcast):
        """A transfer's place, mask and attributes; and each element's position, if it has one."""
        dimensions = self.random.permutation(3)[: len(shape)].tolist()
        if may_broadcast and len(shape) > 1 and self.number(0, 1):
            dimensions[self.number(0, len(shape) - 1)] = None
        start = [self.number(0, size - 1) for size in MEMORY]
        moved = sorted(each for each in dimensions if each is not None)
        mask, on = "", np.ones([shape[dimensions.index(each)] for each in moved], bool)
        if self.number(0, 1):
            name, on, _ = self.mask(on.shape)
            mask = f", {name}"
        positions = {}
        for lane in np.ndindex(*shape):
            steps = dict(zip(dimensions, lane, strict=True))
            position = tuple(start[axis] + steps.get(axis, 0) for axis in range(3))
            if all(np.less(position, MEMORY)) and on[tuple(steps[each] for each in moved)]:
                positions[lane] = position
        results = listed(0 if each is None else f"d{each}" for each in dimensions)
        inside = listed(str(each is None).lower() for each in dimensions)
        attributes = (
            f"{{permutation_map = affine_map<(d0, d1, d2) -> ({results})>, in_bounds = [{inside}]}}"
        )
        return self.indices(start), f"{mask} {attributes}", positions

    def op_transfer_read(self):
        shape, padding = self.shape(), self.value(())
        place, rest, positions = self.transfer(shape, may_broadcast=True)
        array = np.full(shape, padding.array)
        for lane, position in positions.items():
            array[lane] = self.source[position]
        self.result(
            f"vector.transfer_read %source[{place}], {padding.name}{rest} "
            f": {self.memref}, {self.type(array)}",
            array,
        )

    def op_transfer_write(self):
        a = self.any()
        place, rest, positions = self.transfer(a.array.shape, may_broadcast=False)
        self.lines.append(
            f"vector.transfer_write {a.name}, %target[{place}]{rest} "
            f": {self.type(a)}, {self.memref}"
        )
        for lane, position in positions.items():
            self.target[position] = a.array[lane]

    def op_gather_and_scatter(self):
        a = self.any()
        (mask, on, mask_type), row = (
            self.mask(a.array.shape),
            (self.number(0, 4), self.number(0, 7)),
        )
        offsets, offset_type = (
            self.random.integers(0, 9, on.shape),
            self.vector(on.shape, self.pick(["i32", "index"])),
        )
        name = self.emit(f"arith.constant dense<{offsets.tolist()}> : {offset_type}")
        operands = (
            f"[{self.indices([*row, 3])}][{name}], {mask}, {a.name} : "
            f"{self.memref}, {offset_type}, {mask_type}, {self.type(a)}"
        )
        self.result(
            f"vector.gather %source{operands} into {self.type(a)}",
            np.where(on, self.source[row][3 + offsets], a.array),
        )
        self.lines.append(f"vector.scatter %target{operands}")
        self.target[row][3 + offsets[on]] = a.array[on]

    def op_masked_load_and_store(self):
        a, packs = self.value(self.shape(1)), self.number(0, 1)
        (mask, on, mask_type), row = (
            self.mask(a.array.shape),
            (self.number(0, 4), self.number(0, 7)),
        )
        types = f"{self.memref}, {mask_type}, {self.type(a)}"
        operands = f"[{self.indices([*row, 2])}], {mask}, {a.name} : {types}"
        load, store = ("expandload", "compressstore") if packs else ("maskedload", "maskedstore")
        columns, array = 2 + (np.arange(on.sum()) if packs else np.flatnonzero(on)), a.array.copy()
        array[on] = self.source[row][columns]
        self.result(f"vector.{load} %source{operands} into {self.type(a)}", array)
        self.lines.append(f"vector.{store} %target{operands}")
        self.target[row][columns] = a.array[on]

    def branch(self, condition, a, b, type_):
        """The sum of `a` and `b` if the condition holds, and else `a`."""
        total = next(self.names)
        return (
            f"scf.if {condition} -> {type_} {{\n"
            f"{total} = arith.add{self.suffix} {a}, {b} : {type_}\n"
            f"scf.yield {total} : {type_}\n}} else {{\nscf.yield {a} : {type_}\n}}"
        )

    def op_if(self):
        a, limit = self.any(), self.number(0, 1)
        b = self.value(a.array.shape)
        condition = self.emit(f"arith.cmpi ult, %zero, {self.index(limit)} : index")
        self.result(self.branch(condition, a.name, b.name, self.type(a)), a.array + b.array * limit)

    def op_for(self):
        """Two vectors that change places at each step, with a branch inside."""
        a, trips, limit = self.any(), self.number(0, 4), self.number(0, 3)
        b, type_ = self.value(a.array.shape), self.type(a)
        bounds = "{} to {} step {}".format(*map(self.index, (1, 1 + 2 * trips, 2)))
        cut = self.index(1 + 2 * limit)
        name, counter, x, y, early, total = itertools.islice(self.names, 6)
        self.lines += [
            f"{name}:2 = scf.for {counter} = {bounds}",
            f"iter_args({x} = {a.name}, {y} = {b.name}) -> ({type_}, {type_}) {{",
            f"{early} = arith.cmpi ult, {counter}, {cut} : index",
            f"{total} = {self.branch(early, x, y, type_)}",
            f"scf.yield {y}, {total} : {type_}, {type_}\n}}",
        ]
        first, second = a.array, b.array
        for trip in range(trips):
            first, second = second, first + second * (trip < limit)
        self.logged(f"{name}#0", first, 4 * (abs(a.array) + abs(b.array)))
        self.logged(f"{name}#1", second)

    def op_while(self):
        """It branches in the region before its condition, which runs once more than the other."""
        a, trips = self.any(), self.number(0, 3)
        b, type_, one, end = (
            self.value(a.array.shape),
            self.type(a),
            self.index(1),
            self.index(trips),
        )
        name, n, x, more, total, m, y, following = itertools.islice(self.names, 8)
        carried = f"index, {type_}"
        self.lines += [
            f"{name}:2 = scf.while ({n} = %zero, {x} = {a.name}) : ({carried}) -> ({carried}) {{",
            f"{more} = arith.cmpi ult, {n}, {end} : index",
            f"{total} = {self.branch(more, x, b.name, type_)}",
            f"scf.condition({more}) {n}, {total} : {carried}",
            f"}} do {{\n^body({m}: index, {y}: {type_}):",
            f"{following} = arith.addi {m}, {one} : index",
            f"scf.yield {following}, {y} : {carried}\n}}",
        ]
        self.logged(f"{name}#1", a.array + trips * b.array)
