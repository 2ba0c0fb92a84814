"""The scatters and sorts of exporters, on a device and on the reference, against NumPy."""

import numpy as np
import pytest

import vkrun
from tests.compilers.mlir.helpers import f32, i32, random, shaped, small_integers

RNG = np.random.default_rng


def scatter(values, indices, into, body, settings, element="f32", dialect="tm_tensor"):
    """Return a function of a tensor, indices and values. The body makes %y of %new and %old."""
    v, t = (shaped("tensor", [each], element) for each in (values, into))
    return f"""func.func @f(%x: {t}, %at: tensor<{indices}>, %v: {v}) -> {t} {{
      %r = {dialect}.scatter {settings} ins(%v, %at : {v}, tensor<{indices}>) outs(%x : {t}) {{
      ^bb0(%new: {element}, %old: {element}):
        %y = {body} : {element}
        {dialect}.yield %y : {element}
      }} -> {t}
      return %r : {t}
    }}"""


def settings(axes, is_unique):
    return f"{{dimension_map = array<i64: {axes}>}} unique_indices({str(is_unique).lower()})"


ROWS = scatter("?x1x3", "?x1xi32", "5x3", "arith.subf %new, %old", settings(0, True))


def test_unique_indices_count_from_the_end_and_must_be_inside(loads):
    function, x, values = loads(ROWS), random(5, 3), random(2, 1, 3)
    expected = x.copy()
    expected[[3, -5]] = values[:, 0] - x[[3, -5]]
    assert (function(x, i32([3], [-5]), values) == expected).all()
    assert (x == random(5, 3)).all()
    for outside in 5, -6:
        with pytest.raises(vkrun.Error, match=r"an index .*leaves"):
            function(x, i32([3], [outside]), values)
    with pytest.raises(vkrun.Error, match="disagree on a size"):
        function(x, i32([3]), values)


def test_a_scatter_updates_its_input_in_one_parallel_dispatch(device):
    function = vkrun.loads(ROWS, device=device)
    [result] = function.runner.executable.signature.results
    x, at, values = random(5, 3), i32([4], [1]), random(2, 1, 3)
    expected = function(x, at, values)
    [(step, _)] = function.runner.launchers([x, at, values, x])
    function(x, at, values, x)
    assert result.updates == 0 and step.grid != (1, 1, 1) and (x == expected).all()


def test_repeated_indices_apply_in_their_order(loads):
    """Differences do not commute. One element gets more updates than lavapipe lets a loop take."""
    text = scatter("?", "?x2xi32", "3x4", "arith.subi %new, %old", settings("1, 0", False), "i32")
    function = loads(text)
    for count in 0, 1, 37, 90_000:
        at = RNG(count).integers(0, 3, (count, 2), np.int32) * (np.arange(count) % 8 < 1)[:, None]
        values, x = small_integers(1, count, np.int32), small_integers(2, (3, 4), np.int32)
        expected = x.tolist()
        for (column, row), value in zip(at.tolist(), values.tolist(), strict=True):
            expected[row][column] = value - expected[row][column]
        assert function(x, at, values).tolist() == expected


def test_windows_may_overlap_and_elements_may_be_bytes(loads):
    text = scatter("9x2x3", "9x1xi32", "6x5", "arith.subi %new, %old", settings(0, False), "i8")
    x, values = small_integers(1, (6, 5), np.int8), small_integers(2, (9, 2, 3), np.int8)
    at, expected = RNG(3).integers(0, 5, (9, 1), np.int32), x.copy()
    for [row], window in zip(at, values, strict=True):
        expected[row : row + 2, :3] = window - expected[row : row + 2, :3]
    assert (loads(text)(x, at, values) == expected).all()


@pytest.mark.parametrize("is_unique", ["true", "false"])
def test_irees_scatter_has_a_batch_of_any_rank_and_skips_what_is_outside(loads, is_unique):
    how = f"dimension_map = [0] unique_indices({is_unique})"
    text = scatter(
        "2x2x3", "2x2xi32", "4x3", "arith.addf %new, %old", how, "f32", "iree_linalg_ext"
    )
    x, values = random(4, 3), random(2, 2, 3)
    expected = x.copy()
    expected[[2, 0]] += values[[0, 1], [0, 1]]
    assert (loads(text)(x, i32([2, 4], [-1, 0]), values) == expected).all()


def sort(shape, axis, comparison, end="return %r#0, %r#1 : !v, !i", results="!v, !i"):
    return f"""!v = tensor<{shape}xf32> !i = tensor<{shape}xi32>
    func.func @f(%x: !v, %tags: !i) -> ({results}) {{
      %r:2 = tm_tensor.sort dimension({axis}) outs(%x, %tags : !v, !i) {{
      ^bb0(%a: f32, %b: f32, %i: i32, %j: i32):
        %y = {comparison}
        tm_tensor.yield %y : i1
      }} -> !v, !i
      {end}
    }}"""


@pytest.mark.parametrize(
    "comparison, key",
    [
        ("arith.cmpf ole, %a, %b : f32", lambda x: x),
        ("arith.cmpf olt, %b, %a : f32", lambda x: np.where(np.isnan(x), -9, -x.clip(-5, 5))),
        ("arith.cmpi sgt, %i, %j : i32", None),
    ],
    ids=["ascending", "descending", "by-the-second"],
)
def test_a_sort_is_stable_and_counts_nan_as_largest(loads, comparison, key):
    function = loads(sort("2x?x3", 1, comparison))
    for length in 0, 1, 2, 5, 16, 17, 1000:
        x = RNG(length).choice(f32(-np.inf, -2, 0, 1, 1.5, np.inf, np.nan), (2, length, 3))
        tags = RNG(1).integers(0, 99, x.shape, np.int32)
        order = np.argsort(key(x) if key else -tags, 1, kind="stable")
        for found, given in zip(function(x, tags), (x, tags), strict=True):
            np.testing.assert_array_equal(found, np.take_along_axis(given, order, 1))


def test_a_sort_of_which_only_the_start_is_used(loads):
    end = (
        "%y = tensor.extract_slice %r#1[1] [4] [2] : !i to tensor<4xi32> return %y : tensor<4xi32>"
    )
    function = loads(sort("70000", 0, "arith.cmpf oge, %a, %b : f32", end, "tensor<4xi32>"))
    x = random(70_000)
    found = function(x, np.arange(70_000, dtype=np.int32))
    assert (found == np.argsort(-x, kind="stable")[1:9:2]).all()


@pytest.mark.parametrize("dialect, has_indices", [("tm_tensor", True), ("iree_linalg_ext", False)])
def test_top_k_merges_with_its_outs_and_prefers_the_lower_index(loads, dialect, has_indices):
    given = "%x, %tags : !x, !tags" if has_indices else "%x : !x"
    function = loads(f"""
    !x = tensor<2x?xf32> !tags = tensor<2x?xi32> !v = tensor<2x4xf32> !i = tensor<2x4xi32>
    func.func @f(%x: !x, %tags: !tags, %v: !v, %i: !i) -> (!v, !i) {{
      %r:2 = {dialect}.topk dimension(1) ins({given}) outs(%v, %i : !v, !i) {{
      ^bb0(%a: f32, %b: f32):
        %y = arith.cmpf ogt, %a, %b : f32
        {dialect}.yield %y : i1
      }} -> !v, !i
      return %r#0, %r#1 : !v, !i
    }}""")
    old = np.tile(f32(9, 3, -9, -9), (2, 1)), np.tile(i32(500, 7, 501, 502), (2, 1))
    for length in 1, 40:
        x, places = small_integers(5, (2, length), np.float32), np.arange(length, dtype=np.int32)
        tags = np.tile(places[::-1] * 2 if has_indices else places, (2, 1))
        both = [np.hstack(each) for each in zip(old, (x, tags), strict=True)]
        order = np.lexsort((both[1], -both[0]))[:, :4]
        for found, candidates in zip(function(x, tags, *old), both, strict=True):
            assert (found == np.take_along_axis(candidates, order, 1)).all()


@pytest.mark.parametrize(
    "text, cause",
    [
        (ROWS.replace("i64: 0", "i64: 2"), "dimension_map must name different dimensions"),
        (ROWS.replace("?x1xi32", "?x2xi32"), "an integer for each entry"),
        (ROWS.replace("?x1x3", "?x1x4"), "the shapes of its operands disagree"),
        (ROWS.replace("?x1x3", "?"), "a batch, and then a slice"),
        (ROWS.replace("unique_indices", "sorted"), "does not know its attribute sorted"),
        (ROWS.replace("%old: f32", "%old: f32, %more: f32"), r"region must take \(f32, f32\)"),
        (sort("4", 1, "arith.cmpf ole, %a, %b : f32"), "a dimension that its tensors have"),
    ],
)
def test_a_malformed_op_is_refused(device, text, cause):
    with pytest.raises(vkrun.InputError, match=rf":\d: cannot lower tm_tensor.\w+: .*{cause}"):
        vkrun.loads(text, device=device)
