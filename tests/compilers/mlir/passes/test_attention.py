"""IREE's attention op, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import vkrun
from tests import support
from tests.compilers.mlir.helpers import DTYPES, load, random, save, shaped, temporary_bytes
from vkrun.api.compilation import compile_mlir

LOOPS = "(h, m, k1, k2, n)"
SIZES = {"h": 2, "m": 5, "k1": 12, "k2": 7, "n": 70}
PLAIN = {"q": "h m k1", "k": "h k2 k1", "v": "h k2 n", "scale": "", "out": "h m n"}
IDENTITY = "iree_linalg_ext.yield %score : f32"
CAPPED = """%cap = math.tanh %score : f32
    iree_linalg_ext.yield %cap : f32"""


def source(layouts, element, region=IDENTITY, mask="i1", is_dynamic=False, is_generic=False):
    def type_of(name, loops):
        shape = ["?" if is_dynamic else SIZES[loop] for loop in loops.split()]
        return shaped("tensor", shape, mask if name == "mask" else element) if loops else element

    types = {name: type_of(name, loops) for name, loops in layouts.items()}
    maps = ", ".join(f"affine_map<{LOOPS} -> ({', '.join(x.split())})>" for x in layouts.values())
    names, given = (", ".join(x[:-1]) for x in ([f"%{x}" for x in types], [*types.values()]))
    body, out = f"{{\n^bb0(%score: f32): // A comment with a {{.\n{region}\n}}", types["out"]
    op = f"""iree_linalg_ext.attention {{indexing_maps = [{maps}],
        decomposition_config = {{a = {{}}}}}}
        ins({names} : {given}) outs(%out : {out}) {body} -> {out}"""
    if is_generic:
        body = body.replace(IDENTITY, '"iree_linalg_ext.yield"(%score) : (f32) -> ()')
        op = f""""iree_linalg_ext.attention"({names}, %out) <{{indexing_maps = [{maps}]}}> ({body})
            : ({given}, {out}) -> {out}"""
    arguments = ", ".join(f"%{name}: {type_}" for name, type_ in types.items())
    return f"func.func @f({arguments}) -> {out} {{\n%r = {op}\nreturn %r : {out}\n}}"


def arrays(layouts, element):
    shapes = {name: [SIZES[loop] for loop in loops.split()] for name, loops in layouts.items()}
    return {name: random(*x, dtype=DTYPES[element]) if x else 0.5 for name, x in shapes.items()}


def expected(layouts, given, score=lambda x: x):
    spelled = {
        x: "".join(y.replace("k1", "d").replace("k2", "t").split()) for x, y in layouts.items()
    }
    q, k, v = (given[name].astype(float) for name in "qkv")
    weights = np.exp(score(given["scale"] * np.einsum("{q},{k}->hmt".format(**spelled), q, k)))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return np.einsum("hmt,{v}->{out}".format(**spelled), weights, v)


@pytest.fixture(params=[7, 70], ids=["few-keys", "many-keys"])
def keys(request, monkeypatch):
    """With many keys, the op becomes two products and a softmax."""
    monkeypatch.setitem(SIZES, "k2", request.param)
    return request.param


@pytest.mark.parametrize(
    ("element", "changes", "options"),
    [
        ("f16", {}, {}),
        ("f32", {"v": "h n k2", "k": "k1 k2", "out": "m n h"}, {"is_generic": True}),
        ("f32", {}, {"is_dynamic": True}),
    ],
)
def test_layouts_and_forms(device, tmp_path, keys, element, changes, options):
    layouts = PLAIN | changes
    given = arrays(layouts, element)
    load(tmp_path, source(layouts, element, **options), device)(*given.values())
    assert_allclose(given["out"], expected(layouts, given), atol=1e-3 if element == "f16" else 1e-5)


@pytest.mark.parametrize("family", ["gpu"], indirect=True)
def test_many_queries_store_no_scores_on_a_gpu(family, tmp_path, monkeypatch):
    monkeypatch.setitem(SIZES, "m", 512)
    monkeypatch.setitem(SIZES, "k2", 70)
    given, function = arrays(PLAIN, "f32"), load(tmp_path, source(PLAIN, "f32"), family)
    function(*given.values())
    assert_allclose(given["out"], expected(PLAIN, given), atol=1e-5)
    assert temporary_bytes(function) == 0


@pytest.mark.parametrize("kind", ["i1", "f32"])
def test_the_region_comes_before_the_mask(device, tmp_path, keys, kind):
    layouts = {**dict(list(PLAIN.items())[:4]), "mask": "m k2", "out": PLAIN["out"]}
    given, allowed = arrays(layouts, "f32"), np.tri(5, keys, -1, dtype=bool)[:, ::-1].copy()
    bias = np.where(allowed, given["mask"] * (kind == "f32"), -np.inf).astype("f4")
    given["mask"] = allowed if kind == "i1" else bias
    wanted = expected(layouts, given, lambda x: np.tanh(x) + bias)
    path = save(tmp_path, source(layouts, "f32", CAPPED, kind))
    support.tool("cc")
    for attend in vkrun.load(path, device=device), vkrun.reference(path):
        given["out"][:] = 9
        attend(*given.values())
        assert_allclose(given["out"], wanted, atol=1e-5)


def test_with_few_keys_it_is_one_dispatch_with_no_temporary(tmp_path):
    steps = compile_mlir(save(tmp_path, source(PLAIN, "f16")), None).steps
    assert [type(x).__name__ for x in steps if hasattr(x, "buffer") or hasattr(x, "grid")] == [
        "Dispatch"
    ]


def test_sizes_that_disagree_are_refused(device, tmp_path):
    given = arrays(PLAIN, "f32")
    given["v"] = random(2, 6, 70)
    with pytest.raises(
        vkrun.InputError, match="line 2: the operands disagree on the size of loop 3"
    ):
        load(tmp_path, source(PLAIN, "f32", is_dynamic=True), device)(*given.values())


def test_lines_after_it_keep_their_numbers(tmp_path):
    text = source(PLAIN, "f32").replace("return %r", "return %missing")
    with pytest.raises(vkrun.InputError, match=f"mlir:{text.count(chr(10))}:.*undeclared"):
        compile_mlir(save(tmp_path, text), None)


def test_an_unknown_attribute_is_refused(tmp_path):
    text = source(PLAIN, "f32").replace("{indexing_maps", "{is_causal = true, indexing_maps")
    with pytest.raises(vkrun.InputError, match="does not know its attribute is_causal"):
        compile_mlir(save(tmp_path, text), None)
