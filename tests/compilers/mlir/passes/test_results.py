"""Tensors are values: where results go, and what a call returns."""

import numpy as np
import pytest

import vkrun
from tests import support
from tests.compilers.mlir import helpers
from tests.compilers.mlir.helpers import f32, save

UPDATE = """
func.func @update(%x: tensor<3xf32>, %v: tensor<1xf32>) -> tensor<3xf32> {
  %y = tensor.insert_slice %v into %x[1] [1] [1] : tensor<1xf32> into tensor<3xf32>
  return %y : tensor<3xf32>
}"""
APPEND = """
func.func @append(%cache: tensor<?x2xf32>, %row: tensor<1x2xf32>, %at: index) -> tensor<?x2xf32> {
  %new = tensor.insert_slice %row into %cache[%at, 0] [1, 2] [1, 1]
    : tensor<1x2xf32> into tensor<?x2xf32>
  return %new : tensor<?x2xf32>
}"""
JOIN = """
func.func @join(%past: tensor<?x2xf32>, %row: tensor<1x2xf32>) -> (tensor<?x2xf32>, index) {
  %c0 = arith.constant 0 : index
  %all = tensor.concat dim(0) %past, %row : (tensor<?x2xf32>, tensor<1x2xf32>) -> tensor<?x2xf32>
  %rows = tensor.dim %all, %c0 : tensor<?x2xf32>
  return %all, %rows : tensor<?x2xf32>, index
}"""
TRANSPOSE = """
func.func @turn(%x: tensor<96x96xf32>) -> tensor<96x96xf32> {
  %empty = tensor.empty() : tensor<96x96xf32>
  %y = linalg.transpose ins(%x : tensor<96x96xf32>) outs(%empty : tensor<96x96xf32>)
    permutation = [1, 0]
  return %y : tensor<96x96xf32>
}"""
T, HALF = "tensor<4xf32>", "tensor<2xf32>"
FILL = f"linalg.fill ins(%seven : f32) outs(%part : {HALF}) -> {HALF}"
# What is done with %x, whether that makes it a destination, and the result for 1, 2, 3, 4.
USES = {
    "outs": (f"%y = linalg.fill ins(%seven : f32) outs(%x : {T}) -> {T}", True, [7, 7, 7, 7]),
    "outs_through_a_slice": (
        f"""%part = tensor.extract_slice %x[1] [2] [1] : {T} to {HALF}
        %new = {FILL}
        %y = tensor.insert_slice %new into %x[1] [2] [1] : {HALF} into {T}""",
        True,
        [1, 7, 7, 4],
    ),
    "outs_through_a_loop": (
        f"""%y = scf.forall (%i) = (0) to (4) step (2) shared_outs(%all = %x) -> {T} {{
          %part = tensor.extract_slice %all[%i] [2] [1] : {T} to {HALF}
          %new = {FILL}
          scf.forall.in_parallel {{
            tensor.parallel_insert_slice %new into %all[%i] [2] [1] : {HALF} into {T}
          }}
        }}""",
        True,
        [7, 7, 7, 7],
    ),
    "ins_and_outs": (
        f"%y = linalg.add ins(%x, %x : {T}, {T}) outs(%x : {T}) -> {T}",
        False,
        [2, 4, 6, 8],
    ),
    "one_element": (f"%y = tensor.insert %seven into %x[%c1] : {T}", False, [1, 7, 3, 4]),
    "unchanged": (f"%y = tensor.cast %x : {T} to {T}", False, [1, 2, 3, 4]),
    "carried": (
        f"""%y = scf.for %i = %c1 to %c3 step %c1 iter_args(%t = %x) -> {T} {{
          %next = arith.addf %t, %t : {T}
          scf.yield %next : {T}
        }}""",
        False,
        [4, 8, 12, 16],
    ),
}


@pytest.fixture
def both(device, tmp_path):
    """Loads MLIR text for the device and for the reference, which are called alike."""
    support.tool("cc")
    return lambda text: (
        helpers.load(tmp_path, text, device),
        vkrun.reference(save(tmp_path, text)),
    )


@pytest.mark.parametrize("use", USES)
def test_only_a_destination_is_written_in_place(use, driver, tmp_path):
    body, is_destination, expected = USES[use]
    text = f"""func.func @f(%x: {T}) -> {T} {{
      {helpers.indices(1, 3)} %seven = arith.constant 7.0 : f32
      {body}
      return %y : {T}
    }}"""
    x = f32(1, 2, 3, 4)
    y = helpers.load(tmp_path, text, None)(x)
    assert y.tolist() == expected
    assert y is x if is_destination else x.tolist() == [1, 2, 3, 4]


def test_a_result_is_returned_or_written_to_its_room(both):
    for update in both(UPDATE):
        x, room = f32(0, 1, 2), f32(9, 9, 9)
        assert update(x, f32(7)).tolist() == [0, 7, 2]
        assert update(x, f32(8), room) is None
        assert (x.tolist(), room.tolist()) == ([0, 1, 2], [0, 8, 2])
        with pytest.raises(vkrun.InputError, match=r"2 arguments \(x, v\), or 3 with room for"):
            update(x)


def test_the_shape_of_a_result_follows_from_the_inputs(both):
    for join in both(JOIN):
        assert str(join.signature) == (
            "(past: ?x2xf32, row: 1x2xf32) -> (result0: ?x2xf32, result1: index)"
        )
        assert [(x.shape, x.dtype) for x in join.signature.results] == [
            ((None, 2), np.float32),
            ((), np.int32),
        ]
        for rows in 3, 0:
            ramp = np.arange(2 * rows + 2, dtype="f4").reshape(-1, 2)
            joined, count = join(ramp[:-1], ramp[-1:])
            assert (joined.tolist(), count) == (ramp.tolist(), rows + 1)
        with pytest.raises(vkrun.InputError, match=r"5x2xf32, but .* is 2x2xf32"):
            join(ramp, ramp, np.zeros((5, 2), "f4"), np.zeros((), "i4"))


def test_the_shape_of_a_result_is_traced_back_through_a_loop(driver, tmp_path):
    text = """!t = tensor<?xf32>
    func.func @f(%n: index, %x: f32) -> !t {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %empty = tensor.empty(%n) : !t
      %all = scf.for %i = %c0 to %n step %c1 iter_args(%t = %empty) -> !t {
        %next = tensor.insert %x into %t[%i] : !t
        scf.yield %next : !t
      }
      return %all : !t
    }"""
    fill = helpers.load(tmp_path, text, None)
    assert fill(3, 7.0).tolist() == [7, 7, 7]
    with pytest.raises(vkrun.InputError, match="is 3xf32"):
        fill(3, 7.0, np.zeros(4, "f4"))


def test_buffers_in_give_buffers_out(both, device):
    for join in both(JOIN):
        past, row = device.buffer(f32([1, 2])), device.buffer(f32([3, 4]))
        joined, _ = join(past, row)
        assert isinstance(joined, vkrun.Buffer)
        assert (joined.dtype, np.asarray(joined).tolist()) == (np.float32, [[1, 2], [3, 4]])
        assert isinstance(join(past, f32([3, 4]))[0], np.ndarray)


@pytest.mark.parametrize("text", [UPDATE, APPEND], ids=["static", "dynamic"])
def test_an_update_of_the_same_memory_copies_nothing(text, device, tmp_path):
    update = helpers.load(tmp_path, text, device)
    x, *rest = (f32(0, 1, 2), f32(7)) if text is UPDATE else (f32([0, 1], [2, 3]), f32([7, 8]), 1)
    update(x, *rest, x)
    assert x.tolist() == ([0, 7, 2] if text is UPDATE else [[0, 1], [7, 8]])
    assert len(update.runner.launchers((x, *rest, x))) == 1
    assert not update.runner.plan((x, *rest, x)).copied


def test_any_other_overlap_reads_the_input_as_it_was(both, device):
    ramp = np.arange(97 * 96, dtype="f4").reshape(97, 96)
    for turn in both(TRANSPOSE):
        for place in np.array, device.buffer:
            for start in 0, 1:
                memory = place(ramp)
                turn(memory[:96], memory[start : start + 96])
                assert (np.asarray(memory)[start : start + 96] == ramp[:96].T).all()
        x = ramp[:96].copy()
        turn(x.T, x)
        assert (x == ramp[:96]).all()


def test_the_copy_of_an_overlapping_input_is_recorded(device, tmp_path):
    turn, ramp = helpers.load(tmp_path, TRANSPOSE, device), helpers.random(96, 96)
    x = device.buffer(ramp)
    with device.record() as graph:
        turn(x, x)
    for expected in ramp.T, ramp:
        graph()
        assert (x.numpy() == expected).all()


def test_two_results_cannot_share_memory(driver, tmp_path):
    text = f"""func.func @f(%x: {T}) -> ({T}, {T}) {{
      %y = arith.negf %x : {T}
      return %x, %y : {T}, {T}
    }}"""
    room = np.zeros(4, "f4")
    with pytest.raises(vkrun.InputError, match="both are written"):
        helpers.load(tmp_path, text, None)(f32(1, 2, 3, 4), room, room)


def test_numbers_and_lists_stand_for_tensors(device, tmp_path):
    text = """func.func @f(%a: tensor<?x2xi8>, %n: tensor<1xi8>) -> (tensor<?x2xi8>, tensor<1xi8>) {
      %b = arith.addi %a, %a : tensor<?x2xi8>
      %m = arith.muli %n, %n : tensor<1xi8>
      return %b, %m : tensor<?x2xi8>, tensor<1xi8>
    }"""
    function = helpers.load(tmp_path, text, device)
    assert [x.tolist() for x in function([[1, 2], [-3, 255]], 5)] == [[[2, 4], [-6, -2]], [25]]
    assert isinstance(function(device.buffer(np.int8([[1, 2]])), 5)[1], vkrun.Buffer)
    for wrong, cause in [
        ([[1, 256]], "is 256, which does not fit in i8"),
        ([[1, 2.5]], "must be an integer"),
        ([[1, 2], [3]], "not a list"),
        ([[1, 2, 3]], "the signature has"),
    ]:
        with pytest.raises(vkrun.InputError, match=cause):
            function(wrong, 5)


def test_bench_takes_the_inputs_alone(driver, tmp_path):
    assert vkrun.bench(
        helpers.load(tmp_path, UPDATE, None), f32(0, 1, 2), f32(7), repeats=1
    ).samples


def test_the_command_line_needs_no_results(driver, tmp_path):
    path = save(tmp_path, JOIN)
    for results in (), ("_", "_"), ("result1:_",):
        done = support.vkrun(path, "--args", "1x2xf32=1,2", "3,4", *results)
        assert done.stdout == "2:2x2xf32=1,2,3,4\n3:i32=2\n", done.stderr


def test_check_takes_an_update_of_the_same_memory_as_written(driver, tmp_path):
    arguments = "--args", "0,1,2", "7", "%x", "--expect", "x:0,7,2"
    assert support.vkrun("check", save(tmp_path, UPDATE), *arguments).returncode == 0


def test_a_case_of_version_1_finds_its_result_in_the_input(driver, tmp_path):
    """The second result was argument 2 then, since the first had none."""
    text = f"""func.func @f(%x: {T}, %v: {HALF}) -> ({T}, {T}) {{
      %y = tensor.insert_slice %v into %x[1] [2] [1] : {HALF} into {T}
      %z = arith.negf %x : {T}
      return %y, %z : {T}, {T}
    }}"""
    save(tmp_path, text)
    (tmp_path / "old.vkrun.toml").write_text(
        'version = 1\nkernel = "kernel.mlir"\nargs = ["1,2,3,4", "2:_", "8,9"]\n'
        'expect = ["x:1,8,9,4", "2:-1,-2,-3,-4"]\n'
    )
    done = support.vkrun("test", tmp_path / "old.vkrun.toml")
    assert done.returncode == 0, done.stdout
