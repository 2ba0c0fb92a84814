"""Whole models, as exporters write them: weights, assertions, scans and f64."""

import math
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vkrun
from tests import support
from tests.compilers.mlir.helpers import (
    DTYPES,
    has_type,
    i32,
    load,
    random,
    save,
    shaped,
    small_integers,
)
from tests.compilers.mlir.models import ModelWriter
from vkrun.compilers import weights
from vkrun.compilers.mlir.tools import Tools, find_mlir_opt

TOKENS, WIDTH, HIDDEN = 6, 16, 48


def language_model(layers, statistics="f32"):
    """The text, and the same in NumPy."""
    w, table = ModelWriter(), random(20, WIDTH)
    matrices = [
        (random(layers, HIDDEN, WIDTH)[n], random(layers, WIDTH, HIDDEN)[n]) for n in range(layers)
    ]
    x = w.embedding(w.argument([TOKENS], "i32"), w.weights(table))
    for up, down in matrices:
        hidden = w.gelu(w.linear(w.layernorm(x, statistics), w.weights(up)))
        x = w.binary("addf", x, w.linear(hidden, w.weights(down)))

    def in_numpy(tokens):
        x = table[tokens].astype(float)
        for up, down in matrices:
            hidden = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) @ up.T
            x = x + hidden * (1 + np.vectorize(math.erf)(hidden / 2**0.5)) / 2 @ down.T
        return x

    return w.text(x), in_numpy


def run(function, tokens=(3, 19, 0, 7, 7, 1)):
    function(i32(*tokens), out := np.empty((TOKENS, WIDTH), np.float32))
    return out, list(tokens)


def test_a_model_matches_numpy_and_needs_no_more_for_more_layers(device, tmp_path):
    found = []
    for layers in 2, 5:
        text, in_numpy = language_model(layers)
        out, tokens = run(function := load(tmp_path, text, device))
        assert_allclose(out, in_numpy(tokens), rtol=1e-3, atol=1e-3)
        found.append(
            (len(function.runner.executable.modules), function.runner.planner.temporaries.nbytes)
        )
    # At once there live the residual, the hidden layer, and either its input or its output.
    assert found[0][1] == found[1][1] <= 4 * TOKENS * (2 * WIDTH + HIDDEN) + 512
    assert device.engine.is_checked or found[0][0] == found[1][0] == 4


def test_the_reference_has_the_weights_too(tmp_path):
    support.tool("cc")
    text, in_numpy = language_model(1, "f64")
    out, tokens = run(vkrun.reference(save(tmp_path, text)))
    assert_allclose(out, in_numpy(tokens), rtol=1e-4, atol=1e-4)


def test_a_failed_assertion_names_its_line_and_the_next_call_works(device, tmp_path):
    text, in_numpy = language_model(2)
    function, line = load(tmp_path, text, device), text[: text.index("cf.assert")].count("\n") + 1
    with pytest.raises(
        vkrun.CheckError, match=f"kernel.mlir:{line}: .*no such token|out of bounds"
    ):
        run(function, (3, 20, 0, 7, 7, 1))
    out, tokens = run(function)
    assert_allclose(out, in_numpy(tokens), rtol=1e-3, atol=1e-3)


def test_f64_is_computed_in_f32_only_under_fast_math(device, tmp_path):
    text, in_numpy = language_model(1, "f64")
    if not has_type(device, "f64"):
        with pytest.raises(vkrun.UnsupportedError, match=r"Float64.*--fast-math"):
            load(tmp_path, text, device)
    out, tokens = run(load(tmp_path, text, device, fast_math=not has_type(device, "f64")))
    assert_allclose(out, in_numpy(tokens), rtol=1e-3, atol=1e-3)


def adding(array):
    w = ModelWriter()
    return w.text(w.binary("addf", w.argument(array.shape), w.weights(array)))


def added(path, device, like):
    vkrun.load(path, device=device)(np.zeros_like(like), out := np.empty_like(like))
    return out


def test_new_weights_need_no_compiler(each_device, tmp_path, monkeypatch):
    first, second = random(2, 3, 5)
    assert_array_equal(added(save(tmp_path, adding(first)), each_device, first), first)
    monkeypatch.setattr(Tools, "run", None)
    assert_array_equal(added(save(tmp_path, adding(second)), each_device, second), second)


@pytest.mark.parametrize(
    "form", ["utf-16", "crlf", "bytecode", "section first", "commented", "named"]
)
def test_weights_are_read_however_the_file_was_saved(driver, tmp_path, form):
    text, path = '// {-# "0x" #-}\n' + adding(array := random(3, 5)), tmp_path / "model.mlir"
    code, mark, section = text.rpartition("{-#")
    emit = find_mlir_opt(), "--emit-bytecode"
    saved = {
        "utf-16": lambda: text.encode("utf-16"),
        "crlf": lambda: text.replace("\n", "\r\n").encode(),
        "bytecode": lambda: subprocess.check_output(emit, input=text.encode()),
        "commented": lambda: (
            text.replace('"\n}', '"\n// weights.0: "0x00" #-}\n}').encode() + b"// #-}"
        ),
        "named": lambda: text.replace("weights.0", '"poids é"').encode(),
        "section first": lambda: (mark + section + code).encode(),
    }
    path.write_bytes(saved[form]())
    assert_array_equal(added(path, None, array), array)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.partition("{-#")[0], '"weights.0" has no data in the file'),
        (lambda text: text.replace('"0x04000000', '"0x0400000000'), "has 61 bytes; .* needs 60"),
        (lambda text: text.replace('"0x04000000', '"0x04000000GG'), "is damaged"),
        (lambda text: text[:-40], "cut short"),
    ],
)
def test_damaged_weights_are_refused(driver, tmp_path, damage, message):
    path = save(tmp_path, damage(adding(random(3, 5))))
    for loader in vkrun.load, vkrun.reference:
        with pytest.raises(vkrun.InputError, match=message):
            loader(path)


def test_only_weights_may_pass_the_limit_on_source(driver, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "MOST_IR_BYTES", 2000)
    array = random(30, 50)
    assert_array_equal(added(save(tmp_path, adding(array)), None, array), array)
    with pytest.raises(vkrun.InputError, match="larger than the limit of 2,000 bytes"):
        vkrun.load(save(tmp_path, " " * 2000 + adding(array)))


@pytest.mark.parametrize("element", ["f32", "f16", "i8"])
def test_weights_past_the_largest_buffer_are_split(device, tmp_path, monkeypatch, element):
    engine = device.engine
    monkeypatch.setattr(engine, "target", engine.target._replace(max_storage_bytes=4096))
    table, w = small_integers(0, (211, 20), DTYPES[element]), ModelWriter()
    tokens, stored = w.argument([4], "i32"), w.weights(table)
    widen = {"f32": "", "f16": "extf", "i8": "sitofp"}[element]
    wide = f"%y = arith.{widen} %x0 : {element} to f32"
    lookup = f"""%row = arith.index_cast %x0 : i32 to index
        %column = linalg.index 1 : index
        %v = tensor.extract {stored.name}[%row, %column] : {stored.type}
        {wide.replace("%x0", "%v") if widen else "%y = arith.addf %v, %v : f32"}"""
    rows = w.generic("t->tk", [tokens], w.filled((4, 20), 0.0), lookup)
    product = f"""{wide.replace("%y", "%b").replace("%x0", "%x1") if widen else ""}
        %p = arith.mulf %x0, {"%b" if widen else "%x1"} : f32
        %y = arith.addf %x2, %p : f32"""
    logits = w.generic("tk,vk->tv", [rows, stored], w.filled((4, 211), 0.0), product)
    function = load(tmp_path, w.text(logits), device)
    chosen, exact = [0, 51, 204, 210], table.astype("f4")  # Some of these rows span two buffers.
    assert_array_equal(function(chosen), exact[chosen] @ exact.T * (1 if widen else 2))
    [weight] = [each for each in function.runner.executable.globals if each.nbytes > 4096]
    assert len(weight.parts) == -(-table.nbytes // 4096)


def test_functions_on_one_device_share_equal_weights(vulkan, tmp_path):
    array, storages = random(30, 50), vulkan.engine.memory.storages
    first = load(tmp_path, adding(array), vulkan)
    count = len(storages)
    second = load(tmp_path, adding(array).replace("addf", "mulf").replace("weights.0", "w"), vulkan)
    vulkan.synchronize()
    assert len(storages) == count
    other = load(tmp_path, adding(-array), vulkan)
    del first
    assert_array_equal(second(np.ones_like(array)), array)
    assert_array_equal(other(np.zeros_like(array)), -array)


@pytest.mark.parametrize(
    ("declared", "shape", "axis", "inclusive", "step"),
    [
        ((3, 7), (3, 7), 1, True, "subtract"),
        (("?", 2, "?"), (5, 2, 3), 0, False, "subtract"),
        ((6,), (6,), 0, True, "subtract"),
        ((2, 20_011), (2, 20_011), 1, True, "add"),  # A sum is scanned in chunks.
        (("?", 2), (4099, 2), 0, False, "add"),
        (("?", 2), (3, 2), 0, False, "add"),
    ],
)
def test_a_scan_matches_numpy(device, tmp_path, declared, shape, axis, inclusive, step):
    whole = shaped("tensor", declared, "i32")
    rest = shaped("tensor", declared[:axis] + declared[axis + 1 :], "i32")
    text = f"""
    func.func @f(%x: {whole}, %out: {whole}, %first: {rest}) -> ({whole}, {rest}) {{
      %r:2 = tm_tensor.scan dimension({axis}) inclusive({str(inclusive).lower()})
          ins(%x : {whole}) outs(%out, %first : {whole}, {rest}) {{
      ^bb0(%so_far: i32, %next: i32):
        %y = arith.{step[:3]}i %so_far, %next : i32
        tm_tensor.yield %y : i32
      }} -> {whole}, {rest}
      return %r#0, %r#1 : {whole}, {rest}
    }}"""
    x, out = small_integers(0, shape, "i4"), np.zeros(shape, "i4")
    first = np.array(small_integers(1, shape, "i4").take(0, axis))
    terms = x if inclusive else np.concatenate([np.expand_dims(first, axis), x], axis)
    expected = getattr(np, step).accumulate(terms, axis).take(range(shape[axis]), axis)
    sums, last = load(tmp_path, text, device)(x, out, first)
    assert_array_equal(sums, expected)
    assert_array_equal(last, expected.take(-1, axis))


def test_a_cast_to_uint8_wraps_as_in_pytorch(device, tmp_path):
    w, x = ModelWriter(), np.array([[0, 63.75], [153, 255]], np.float32)
    cast = w.each("%y = arith.fptosi %x0 : f32 to i8", w.argument(x.shape), element="i8")
    load(tmp_path, w.text(cast), device)(x, out := np.empty((2, 2), np.uint8))
    assert out.tolist() == [[0, 63], [153, 255]]


def test_a_reshaped_result_needs_no_temporary(device, tmp_path):
    w, x = ModelWriter(), random(6, 5)
    a = w.softmax(w.argument(x.shape))
    flat = w.let(f"tensor.collapse_shape {a.name} [[0, 1]] : {a.type} into {{T}}", [30])
    function = load(tmp_path, w.text(flat), device)
    function(x, out := np.empty(30, np.float32))
    assert_allclose(out, (np.exp(x) / np.exp(x).sum(1, keepdims=True)).ravel(), rtol=1e-5)
    assert function.runner.planner.temporaries.nbytes == 0


def test_erf_is_good_to_a_few_units_in_the_last_place(device, tmp_path):
    w = ModelWriter()
    x = np.r_[np.linspace(-6, 6, 4089), 1e-30, -0.0, 1e30, np.inf, -np.inf, np.nan, 1].astype("f4")
    erf = load(tmp_path, w.text(w.each("%y = math.erf %x0 : {t}", w.argument((4, 1024)))), device)
    erf(x, out := np.empty_like(x))
    assert_allclose(out, [math.erf(each) for each in x], rtol=4e-7)
    assert np.signbit(out[4090])
