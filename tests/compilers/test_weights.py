"""Taking the data of resources out of MLIR's text."""

import pytest

from vkrun.compilers import weights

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
    text, found = weights.split("k.mlir", data)
    assert text.split("\n") == [*TEXT.split("\n")[:2], *[""] * 9, "// Line 12."]
    assert list(found.blobs) == ["first", "the second"]
    assert found.data_of("first", 4) == bytes([1, 2, 3, 4])
    assert weights.limit_for(data) == weights.MOST_BYTES
