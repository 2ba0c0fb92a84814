"""The value syntax, and files of arrays."""

import gzip
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import vkrun
from tests import fuzz_targets
from vkrun.values.dtypes import NAMES, dtype_named, type_text
from vkrun.values.formatter import file_contents, format_value
from vkrun.values.parser import ValueContext, parse_value
from vkrun.values.value import Value

FLOATS = ValueContext("f32", (None,))
CLEAN = np.array([[1.5, -2, 3], [4000.25, 5, 6]], np.float32)


@pytest.mark.parametrize(
    ("text", "kind", "expected"),
    [
        ("2x2xf32=1,2,3,4", "2x2xf32", [1, 2, 3, 4]),
        ("2x2xi8=[[1, 2], [3, 4]]", "2x2xi8", [1, 2, 3, 4]),
        ("2x2xi8=[1 2][3 4]", "2x2xi8", [1, 2, 3, 4]),
        ("memref<2 x F64>=1 2", "2xf64", [1, 2]),
        ("3xfloat32", "3xf32", [0, 0, 0]),
        ("2XUInt8=0xff", "2xu8", [255, 255]),
        ("0xf32", "0xf32", []),
        ("3xbf16=iota", "3xbf16", [0, 1, 2]),
        ("f16=2.5", "f16", [2.5]),
        ("?x2xi32=1,2,3,4,", "2x2xi32", [1, 2, 3, 4]),
        ("-1,2e1,-inf,0x1.8p1,0x10", "5xf32", [-1, 20, -math.inf, 3, 16]),
        ("0x1b2", "1xf32", [0x1B2]),
        ("1e3", "1xf32", [1000]),
        ("2xi64=9007199254740993,1e3", "2xi64", [9007199254740993, 1000]),
        ("1xu64=18446744073709551615", "1xu64", [2**64 - 1]),
    ],
)
def test_literals(text, kind, expected):
    array = parse_value(text, FLOATS).array
    assert (type_text(array), array.reshape(-1).tolist()) == (kind, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1xi8=300", "300 does not fit in i8"),
        ("1xi32=1.5", "1.5 does not fit in i32"),
        ("1xu32=-1", "does not fit"),
        ("1xi32=nan", "does not fit"),
        ("1xf16=70000", "does not fit in f16"),
        ("1xf64=1e999", "does not fit"),
        ("300xi8=iota", "128 .* does not fit"),
        ("4xf32=1,2,3", "3 values cannot fill the shape 4"),
        ("2x3xf32=[[1,2],[3,4],[5,6]]", "shape 3x2, not 2x3"),
        ("[[1,2],[3]]", "rows differ"),
        ("[1,[2]]", "side by side"),
        ("1,,2", "missing"),
        ("1,...,2", "abridged"),
        ("4xf33", "not an element type"),
        ("_", "does not fix its size"),
        ("", "empty"),
        ("@nowhere.npy", "cannot read nowhere.npy"),
        ("[" * 100, "nested deeper"),
    ],
)
def test_bad_literals(text, message):
    with pytest.raises(vkrun.InputError, match=message):
        parse_value(text, FLOATS)


def test_a_huge_shape_is_refused_before_it_is_allocated():
    with pytest.raises(vkrun.UnsupportedError, match="limit"):
        parse_value("1000000x1000000x1000000xf32=random", FLOATS)


def test_random_values_are_fixed_for_good():
    assert (
        format_value(parse_value("3xf32=random", ValueContext(seed=(0, 0))))
        == "3xf32=0.15071726,0.19554272,0.16532539"
    )
    assert format_value(parse_value("3xi8=random", ValueContext(seed=(7, 1)))) == "3xi8=22,35,79"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        np.asfortranarray(CLEAN),
        CLEAN.astype(">f4"),
        CLEAN.astype(ml_dtypes.bfloat16),
        np.array(2.5, "f4"),
    ],
)
def test_npy_files(tmp_path, saved):
    np.save(tmp_path / "a.npy", saved)
    for text in "@{}", "f64=@{}":
        array = parse_value(text.format(tmp_path / "a.npy"), ValueContext("f32")).array
        assert array.flags.c_contiguous and array.dtype.isnative and array.shape == saved.shape
        assert_array_equal(array.astype("f8"), saved.astype("f8"))


def test_bad_binary_files(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    np.save(tmp_path / "a.npy", CLEAN)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-1])
    (tmp_path / "a.bin").write_bytes(bytes(9))
    for text, message in [
        ("@objects.npy", "never loaded"),
        ("@cut.npy", "23 bytes follow"),
        ("6xi32=@a.npy", "1.5 .* does not fit"),
        ("@a.bin", "9 bytes are no whole number of f32"),
        ("8xu8=@a.bin", "9 values cannot fill"),
    ]:
        with pytest.raises(vkrun.InputError, match=message):
            parse_value(text, FLOATS._replace(folder=str(tmp_path)))


@settings(max_examples=150)
@given(
    st.sampled_from(NAMES),
    st.binary(min_size=48, max_size=48),
    st.sampled_from(["", "npy", "csv", "json", "bin"]),
)
def test_what_is_written_reads_back(tmp_path_factory, name, data, suffix):
    value = Value(np.frombuffer(data, dtype_named(name)).reshape(2, 3, -1))
    text = format_value(value)
    if suffix:
        path = tmp_path_factory.getbasetemp() / f"value.{suffix}"
        path.write_bytes(file_contents(value, str(path)))
        text = f"{type_text(value.array)}=@{path}"
    assert format_value(parse_value(text, FLOATS)) == format_value(value)


PIECES = [
    *'0123456789,;.x=[]{}":-e_? \n\t',
    "f32",
    "i8",
    "nan",
    "inf",
    "0x",
    "iota",
    '"k"',
    '"p"',
    "memref<",
    ">",
]


def case_with_expectation(data):
    return fuzz_targets.case(b'version = 2\nkernel = "k.spv"\nexpect = ["%s"]' % data)


@pytest.mark.parametrize("accepts", [fuzz_targets.value, fuzz_targets.table, case_with_expectation])
def test_any_text_is_read_or_refused_with_our_error(accepts):
    """The texts must reach both outcomes, or they would try too little of the parser."""
    outcomes = set()

    @settings(max_examples=400)
    @given(st.lists(st.sampled_from(PIECES), max_size=14))
    def attempt(pieces):
        outcomes.add(accepts("".join(pieces).encode()))

    attempt()
    assert outcomes == {True, False}


def test_booleans_take_the_type_of_the_kernel(tmp_path):
    np.save(tmp_path / "mask.npy", np.array([True, False]))
    assert format_value(parse_value(f"@{tmp_path}/mask.npy", FLOATS)) == "2xf32=1,0"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[[1.5, -0], [true, "inf"]]', "2x2xf32=1.5,-0,1,inf"),
        ("\ufeff[1,\r\n 2]", "2xf32=1,2"),
        ('["1,5", "2"]', '"1,5" is not a number'),
        ('["1 2"]', '"1 2" is not a number'),
        ("[1, null]", '"null" is not a number'),
        ("[[1, 2], [3]]", "rows differ"),
        ("[1, [2]]", "rows differ"),
        ("[[[1], [2]], [[3, 4], [5, 6]]]", "rows differ"),
    ],
)
def test_json_files(tmp_path, text, expected):
    (tmp_path / "a.json").write_bytes(text.encode())
    assert expected in read_or_error(f"@{tmp_path}/a.json")


def read_or_error(text):
    try:
        return format_value(parse_value(text, FLOATS))
    except vkrun.InputError as error:
        return str(error)


ONE_AND_TWO = np.float32([1, 2]).tobytes()


@pytest.mark.parametrize(
    ("value", "content", "expected"),
    [
        ("@a.bin", ONE_AND_TWO, "2xf32=1,2"),
        ("@a.RAW", ONE_AND_TWO, "2xf32=1,2"),
        ("f32=@a.dat", ONE_AND_TWO, "2xf32=1,2"),
        ("@a.dat", ONE_AND_TWO, "a.dat: its name does not tell its format"),
        ("@a", ONE_AND_TWO, "name it .bin or put a type in front"),
        ("@a.dat", b"level\n1\n2\n3\n", "3xf32=1,2,3"),
        ("f32=@a.dat", "\ufeffµV\r\n1\r\n2\r\n".encode(), "2xf32=1,2"),
        ("f32=@a.dat", b"1\n2\nx\n3\n", 'line 3: "x" is not a number'),
        ("u8=@a.md", b"hi\n", "3xu8=104,105,10"),
        ("u8=@a.bin", b"1\n", "2xu8=49,10"),
        ("@a.csv.gz", gzip.compress(b"1.0,2,3\n", mtime=0), "a .gz file is not read"),
        ("f32=@a.h5", ONE_AND_TWO, "a .h5 file is not read"),
        ("u8=@a.gz", b"\x1f\x8b", "2xu8=31,139"),
    ],
)
def test_only_a_name_or_a_type_makes_a_file_raw(tmp_path, monkeypatch, value, content, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / value.partition("@")[2]).write_bytes(content)
    assert expected in read_or_error(value)


@pytest.mark.parametrize(("name", "has_type"), [("y.h5", 0), ("y.h5", 1), ("y.dat", 0), ("y", 0)])
def test_raw_bytes_are_not_written_under_another_name(name, has_type):
    with pytest.raises(vkrun.InputError, match="no such format"):
        file_contents(Value(CLEAN), name, has_type)
    assert file_contents(Value(CLEAN), "y.dat", has_type=True) == CLEAN.tobytes()
