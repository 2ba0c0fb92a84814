"""Headers as people save them, and compilers and validators that fail."""

import os
import resource
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import vkrun
from tests import support
from tests.kernel_files import STORE_K, write
from tests.support import cli, glsl_text
from vkrun.compilers.shaders.validation import verdict_on
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Module, make
from vkrun.spirv.parsing import parse

pytestmark = pytest.mark.usefixtures("in_empty_folder", "slang_for_hlsl")
STORES_K = "RWStructuredBuffer<int> y;\n[numthreads(1, 1, 1)] void main() { y[0] = K; }\n"
SOURCES = {"comp": glsl_text('#include "a.h"\n' + STORE_K)}
SOURCES |= dict.fromkeys(["hlsl", "slang"], '#include "a.h"\n' + STORES_K)
# Slang's compare-and-swap of a float is not valid SPIR-V.
MISCOMPILED = """
    groupshared float x;
    [numthreads(1, 1, 1)] void main() { InterlockedCompareStoreFloatBitwise(x, 0.0, 1.0); }
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    """As for the other tests here, but most of these need no driver, and so run only once."""
    support.tool("glslangValidator")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("suffix", SOURCES)
def test_headers_may_have_byte_order_marks_and_guard_their_cycles(driver, suffix):
    """An include that is never reached need not exist."""
    Path("lib").mkdir()
    guarded = "#ifndef A\r\n#define A 1\r\n#include <lib/b.h>\r\n#define K (A + B + C)\r\n#endif"
    Path("a.h").write_text(guarded, "utf-8-sig")
    once = '#pragma once\n#include "../a.h"\n#include "c.h"\n#define B 20 // Größe\n'
    Path("lib/b.h").write_text(once, "utf-16")
    write(
        "lib/c.h",
        '#include "b.h"\n#if 0\n#include "none.h"\n#endif\n/*\n#include "c.h" */\n#define C 300',
    )
    y = np.zeros(1, "i4")
    vkrun.load(write(f"k.{suffix}", SOURCES[suffix]))(y, grid=1)
    assert y[0] == 321


@pytest.mark.parametrize("suffix", SOURCES)
def test_a_cycle_of_includes_is_refused(suffix):
    """Each header includes two, so following them to the limit would never end."""
    for name in "abc":
        write(f"{name}.h", "".join(f'#include "{other}.h"\n' for other in "abc" if other != name))
    with pytest.raises(vkrun.InputError, match=r'[abc]\.h:\d: "[abc]\.h" is included .* guards'):
        vkrun.reflect(write(f"k.{suffix}", SOURCES[suffix]))


@pytest.mark.parametrize("suffix", ["hlsl", "slang"])
def test_an_error_in_a_header_has_its_file_and_line(suffix):
    write("a.h", "/* Two\nlines. */\n#define K 1\nstatic int x = 1 +\n  missing;\n")
    with pytest.raises(vkrun.InputError, match=r"/a\.h:5: .*missing"):
        vkrun.reflect(write(f"k.{suffix}", SOURCES[suffix]))


def test_a_printf_format_in_glsl_may_have_any_letters(driver):
    source = (
        '#extension GL_EXT_debug_printf : require\nvoid main() { debugPrintfEXT("Δ1=%d µs", 12); }'
    )
    Path("k.comp").write_text(glsl_text(source), "utf-8")
    cli("check", "k.comp", "--grid", 1, says=["Δ1=12 µs"])


@pytest.mark.parametrize("suffix", ["comp", "slang"])
def test_a_compiler_that_cannot_write_is_not_the_kernels_fault(suffix):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    path = write(f"k.{suffix}", SOURCES[suffix].replace('#include "a.h"', "#define K 1"))
    cli("inspect", path, status=3, says=["cannot write"], preexec_fn=limit_files)


def with_only(monkeypatch, *tools, spirv_val=None):
    """Leave these tools on PATH, and perhaps a stand-in for spirv-val that gives this verdict."""
    folder = Path("bin").resolve()
    folder.mkdir()
    for tool in tools:
        (folder / tool).symlink_to(shutil.which(tool))
    if spirv_val:
        write("bin/spirv-val", f"#!{sys.executable}\nraise SystemExit({spirv_val!r})").chmod(0o755)
    monkeypatch.setenv("PATH", os.fspath(folder))


@pytest.mark.parametrize("validator", ["installed", "missing", "too old"])
def test_an_invalid_module_from_slang_is_refused(validator, monkeypatch):
    """Slang's own validator stands in for one that cannot judge."""
    support.tool("spirv-val")
    if validator != "installed":
        verdict = "error: 2: Invalid capability operand: 6022" * (validator == "too old")
        with_only(monkeypatch, spirv_val=verdict)
        assert vkrun.reflect(write("right.slang", STORES_K.replace("K", "1"))).entry_points
    with pytest.raises(vkrun.InputError, match=r"(?s)invalid module.*AtomicCompareExchange"):
        vkrun.reflect(write("k.slang", MISCOMPILED))


@pytest.mark.parametrize("validator", ["installed", "missing"])
def test_an_invalid_module_from_glslang_is_refused(validator, monkeypatch):
    """glslang lets a shader state an instruction, and this one adds integers as floats."""
    support.tool("spirv-val")
    if validator == "missing":
        with_only(monkeypatch, "glslangValidator")
    head = "#extension GL_EXT_spirv_intrinsics : require\n"
    head += "spirv_instruction(id = OP) int add(int a, int b);\n"
    path = write("k.comp", glsl_text(head + STORE_K.replace("K", "add(y[0], 1)")))
    assert vkrun.reflect(path, defines={"OP": Op.IAdd}).entry_points
    with pytest.raises(vkrun.InputError, match=r"(?s)glslang has made an invalid module.*FAdd"):
        vkrun.reflect(path, defines={"OP": Op.FAdd})


def test_an_old_validator_still_judges_a_module_that_names_slang():
    support.tool("spirv-val")
    module = parse(support.glsl("layout(binding = 0) buffer B { int y; }; void main() { y += 1; }"))
    code = [
        x.replace(source_language=11) if x.opcode == Op.Source else x for x in module.instructions
    ]
    assert verdict_on(Module(module.version_word, module.bound, code).to_bytes()) is None
    code = [make(Op.FAdd, *x[1:]) if x.opcode == Op.IAdd else x for x in code]
    assert "FAdd" in verdict_on(Module(module.version_word, module.bound, code).to_bytes())
