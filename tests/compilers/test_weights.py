"""Taking the data of resources out of MLIR's text."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vkrun
from vkrun.compilers import hex_strings, weights

TEXT = """\
// A comment with {-# in it.
module {}
{-#
  dialect_resources: { // The "weights".
    builtin: {
      first: "0x0400000001020304",
      // hidden: "0x04000000",
      "the second": "0x0400000005"
    }
  }
#-}
// Line 12."""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_any_line_ends_and_encoding(line_end, encoding):
    data = TEXT.replace("\n", line_end).encode(encoding)
    text, found = weights.split("k.mlir", io.BytesIO(data))
    assert text.split("\n") == [*TEXT.split("\n")[:2], *[""] * 9, "// Line 12."]
    assert list(found.blobs) == ["first", "the second"]
    assert found.reader_of("first", 4)(4) == bytes([1, 2, 3, 4])
    assert weights.limit_for(data) == weights.MOST_BYTES


@given(st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 1500)), max_size=4))
def test_strings_are_found_wherever_a_chunk_of_the_file_ends(sizes):
    blobs = {f"w{n}": bytes(x % 251 for x in range(size)) for n, (size, _) in enumerate(sizes)}
    entries = (
        f'{" " * gap}{name}: "0x04000000{data.hex()}"'
        for (name, data), (_, gap) in zip(blobs.items(), sizes, strict=True)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hex_strings, "_CHUNK_BYTES", 700)
        text, found = weights.split("k", io.BytesIO(f"a {{-# {','.join(entries)} #-}} b".encode()))
    assert text == "a  b"
    assert {name: found.reader_of(name, len(x))(len(x)) for name, x in blobs.items()} == blobs


@pytest.mark.parametrize(
    ("form", "is_resource"),
    [
        ("arith.constant {} : tensor<2500xf32>", True),
        ("memref.global constant @w : memref<50x200xi8> = {}", True),
        ("arith.constant {} : tensor<80000xi1>", False),
        ("arith.constant {} : tensor<1250xindex>", False),
        ("arith.constant {} : vector<2500xf32>", False),
    ],
)
def test_a_large_inline_constant_becomes_a_resource_if_its_layout_is_one(form, is_resource):
    data = bytes(range(250)) * 40
    written = form.format(f'dense<"0x{data.hex().upper()}">')
    text, found = weights.split("k.mlir", io.BytesIO(written.encode()))
    assert text == (form.format("dense_resource<vkrun.inline0>") if is_resource else written)
    assert [found.reader_of(x, 10_000)(10_000) for x in found.blobs] == [data] * is_resource


def test_a_file_that_changes_while_it_is_loaded_is_refused(tmp_path):
    (path := tmp_path / "k.mlir").write_text(f'{{-# w: "0x04000000{"AB" * 2000}" #-}}')
    _, found = weights.split(path, weights.open_file(path))
    path.write_text("module {}")
    with pytest.raises(vkrun.InputError, match="has changed"):
        found.reader_of("w", 2000)(2000)
