"""Random functions of the ops that the front end splits: packing, unpacking and attention."""

import numpy as np

from tests.compilers.mlir.helpers import shaped
from tests.compilers.mlir.random_programs.drafting import Batch, Draft, copies_of, listed


def make(seeds, wide):
    draft = Composites()
    for seed in seeds:
        draft.random.seed(seed)
        draft.steps(1)
    arguments = listed(f"{name}: {type_}" for name, (type_, _) in draft.arguments.items())
    types = listed(type_ for _, type_ in draft.results)
    last = f"return {listed(name for name, _ in draft.results)} : {types}"
    text = "\n".join([f"func.func @f({arguments}) -> ({types}) {{", *draft.lines, last, "}"])
    values = [value for _, value in draft.arguments.values()]
    return Batch(text, copies_of(values), results=(None,) * len(seeds), compare=_compare)


def _compare(expected, found):
    for number, (want, got) in enumerate(zip(expected, found, strict=True)):
        if not np.allclose(want, got, atol=1e-5):
            return f"argument {number} should be\n{want}\nand is\n{got}"
    return None


class Composites(Draft):
    def __init__(self):
        super().__init__()
        self.arguments, self.results = {}, []

    def tensor(self, shape, dynamic=()):
        """An argument, and its type."""
        sizes = ["?" if axis in dynamic else size for axis, size in enumerate(shape)]
        values = np.random.default_rng(self.number(0, 999)).uniform(-1, 1, shape).astype("f4")
        self.arguments[name := self.fresh()] = (type_ := shaped("tensor", sizes, "f32")), values
        return name, type_

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def op_pack(self):
        shape = [self.number(1, 7) for _ in range(self.number(1, 3))]
        order, tiled = self.shuffled(range(len(shape))), self.shuffled(range(len(shape)))
        tiles = {axis: self.number(1, 4) for axis in tiled[: self.number(1, 2)]}
        sizes = [-(-shape[axis] // tiles.get(axis, 1)) for axis in order] + [*tiles.values()]
        given, is_dynamic = [*tiles.values()], self.chance()
        if is_dynamic:
            self.arguments[name := self.fresh()] = "index", given[0]
            given[0] = name
        plain, packed = (
            self.tensor(shape),
            self.tensor(sizes, range(len(shape) + 1) if is_dynamic else ()),
        )
        how = (
            f"outer_dims_perm = {order} inner_dims_pos = {[*tiles]} inner_tiles = [{listed(given)}]"
        )
        op, (source, before), (target, after) = "linalg.unpack", packed, plain
        if self.chance():
            op, (source, before), (target, after) = "linalg.pack", plain, packed
            how = f"padding_value({self.emit('arith.constant 9.0 : f32')} : f32) {how}"
        text = f"{op} {source} {how} into {target} : {before} -> {after}"
        self.results.append((self.emit(text), after))

    def op_attention(self):
        sizes = {loop: self.pick([1, 2, 3, 8, 17]) for loop in "bmdtn"}
        layouts = ["bmd", self.pick(["btd", "td"]), "btn", *["mt"] * self.chance(), "bmn"]
        layouts = [self.shuffled(each) for each in layouts]
        *inputs, (out, type_) = (
            self.tensor([sizes[loop] for loop in each], [0] * self.chance(0.3)) for each in layouts
        )
        inputs.insert(3, (self.emit("arith.constant 0.5 : f32"), "f32"))
        layouts.insert(3, [])
        maps = listed(f"affine_map<(b, m, d, t, n) -> ({listed(each)})>" for each in layouts)
        names, types = map(listed, zip(*inputs, strict=True))
        operands = f"ins({names} : {types}) outs({out} : {type_})"
        text = f"iree_linalg_ext.attention {{indexing_maps = [{maps}]}} {operands} -> {type_}"
        self.results.append((self.emit(text), type_))
