"""Tables, as people and spreadsheets save them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from vkrun.values import tables
from vkrun.values.parser import ValueContext, parse_value

CLEAN = np.array([[1.5, -2, 3], [4000.25, 5, 6]], np.float32)


@pytest.fixture(params=["one block", "a block for each line"])
def read(request, tmp_path, monkeypatch):
    if request.param != "one block":
        monkeypatch.setattr(tables, "_BLOCK_CHARACTERS", 1)

    def read_file(content, name="a.csv", element="f32"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return parse_value(f"@{tmp_path / name}", ValueContext(element, (None,))).array

    return read_file


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b"1.5,-2,3\n4000.25,5,6\n"),
        ("a.csv", b"\xef\xbb\xbf1.5,-2,3\r\n\r\n4000.25, 5, 0x6,\r\n,,\r\n"),
        ("a.CSV", b"Results, final\n\nx,y,z\n1.5,-2,3\n# a note\n4000.25,5,6"),
        ("a.csv", b"a;b;c\n1,5;-2;3\n4.000,25;5;6\n"),
        ("a.csv", b'"1.5","-2","3"\n"4,000.25","5","6"\n'),
        ("a.csv", b"Gr\xf6\xdfe\n1.5,-2,3\r4000.25,5,6"),
        ("a.csv", b"2024 results,,\n,,\n1.5,-2,3\n4000.25,5,6"),
        ("a.csv", b"Rate,100\nTaken,May 3,2024\nNa,K,Ca\n1.5,-2,3\n4000.25,5,6"),
        ("é x.tsv", "x\ty\tz\n1,5\t-2\t3\n4000,25\t5\t6\n".encode("utf-16")),
        ("a.txt", b"  1.5  -2 3\n4000.25\t5 6\n"),
        ("a.dat", b"1.5 -2 3\n4000.25 5 6\n"),
    ],
)
def test_forms_of_one_table(read, name, content):
    assert_array_equal(read(content, name), CLEAN, strict=True)


TITLES = [
    *("level", "PM2.5", "Sensor 5", "x1", "温度", "%", "[1/s]", "<x>", "Level (mg/L)", "sep=,"),
    *("Report\n------\nlevel\nmg/L", 'Report\n""\nlevel', "2024 results\nlevel", "\n\n", "#nan"),
]


@pytest.mark.parametrize("title", TITLES)
def test_titles_are_passed_over(read, title):
    assert read(f"{title}\n0.5\n\n0.75\n").tolist() == [0.5, 0.75]


NO_TITLES = [
    *("<0.01", "> 10", "≤0.5", "<LOD", "~5", "$5", "(3)", "5 mg", "5 volts", "1.O", "about 1000"),
    *("USD 5.00", "NA", "n.d.", "#N/A", "#DIV/0!", "-", "?"),
]


@pytest.mark.parametrize("cell", NO_TITLES)
def test_a_first_row_that_is_no_number_is_reported(read, cell):
    with pytest.raises(vkrun.InputError, match=r"line 1: .* is not a number"):
        read(f"{cell}\n0.5\n0.75\n")
    with pytest.raises(vkrun.InputError, match=r"line 2: .* is not a number"):
        read(f"x;y\n{cell};{cell}\n0.5;1\n")


@pytest.mark.parametrize("error", ["#NV", "#N/D", "#I/T", "#¡DIV/0!", "#¿NOMBRE?", "#ÜBERLAUF!"])
def test_a_spreadsheets_error_in_another_language_is_no_comment(read, error):
    with pytest.raises(vkrun.InputError, match=r"line 3: .* is not a number"):
        read(f"x;y\n1;2\n{error};3\n4;5\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,2\n3,x\n", 'line 2: "x" is not a number'),
        ("x,y\n1,2\n3\n", "line 3 has 1 value, but line 2 has 2"),
        ("x,y\nlost,2\n3,4\n", 'line 2: "lost" is not a number'),
        ("x,y\n", 'line 1: "x" is not a number'),
        ("1,,3\n", "line 1: a cell is empty"),
        ("1\n1e999\n", "line 2: 1e999 does not fit"),
        ("1\n1e39\n", "line 2: 1e39 does not fit in f32"),
        ('"1,234"\n"5"\n', "line 1: the comma .* decimals or thousands"),
        ("1.000\t2\n-3\t45.000\n", "line 1: the point .* decimals or thousands"),
        ("1,5;2.5\n", "disagree"),
        ("1.5;2\n2,5;1\n", "line 2: .* disagree"),
        ("", "no numbers"),
        ("value\n1,5\n2,25\n", "line 1 names one column"),
        ("price\n1.234,5\n980,25\n", "line 1 names one column"),
        ("1,5\n2,05\n", "line 2 has 2,05"),
        ('1\n""\n3\n', "line 2: a cell is empty"),
        ('level\n""\n3\n', "line 2: a cell is empty"),
        (",a\n0,1.5\n1,2.5\n", "like an index"),
    ],
)
def test_bad_tables(read, content, message):
    with pytest.raises(vkrun.InputError, match=f"a.csv: .*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("1\t2.500\n2\t3.125\n", [[1, 2.5], [2, 3.125]]),
        ("1.000;2\n1.234.567;3\n", [[1000, 2], [1234567, 3]]),
        ("1.000;2\n0,5;3\n", [[1000, 2], [0.5, 3]]),
        ("1,125;2\n", [1.125, 2]),
        ("1 2 3\n4\n5 6\n", [1, 2, 3, 4, 5, 6]),
    ],
)
def test_the_whole_file_tells_its_marks_and_its_shape(read, content, expected):
    assert read(content).tolist() == expected


def test_commas_in_a_tsv_file_under_a_header_with_commas(read):
    with pytest.raises(vkrun.InputError, match="may separate cells or mark decimals"):
        read("a,b\n1000,2\n-3,45000\n", "a.tsv")


def test_integers_stay_exact(read):
    assert read("9007199254740993\n1e3\n", element="i64").tolist() == [9007199254740993, 1000]
    with pytest.raises(vkrun.InputError, match=r"line 2: 1\.5 does not fit in i32"):
        read("1\n1.5\n", element="i32")
