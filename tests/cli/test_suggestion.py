"""The command that `vkrun inspect` suggests always runs."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import support
from tests.kernel_files import write
from tests.support import cli, glsl_text

pytestmark = pytest.mark.usefixtures("in_empty_folder")

PLAIN = st.sampled_from(["float", "int", "bool", "uvec2", "vec3", "mat2", "Pair"])
MEMBERS = st.lists(st.tuples(PLAIN, st.sampled_from(["", "[2]", "[2][1]"])), min_size=1, max_size=2)
# The declaration of `NAME`, and an expression that uses it.
OPAQUE = st.sampled_from(
    [
        ("", "uniform sampler2D NAME", "textureLod(NAME, vec2(0), 0).x"),
        ("", "uniform isampler3D NAME", "texelFetch(NAME, ivec3(0), 0).x"),
        ("", "uniform samplerCube NAME", "textureLod(NAME, vec3(1), 0).x"),
        ("", "uniform usampler1DArray NAME[2]", "texelFetch(NAME[1], ivec2(0), 0).x"),
        ("", "uniform samplerBuffer NAME", "texelFetch(NAME, 0).x"),
        ("", "uniform sampler NAME", "0"),
        (", rgba8", "uniform image2DArray NAME", "imageLoad(NAME, ivec3(0)).x"),
        (", r32ui", "uniform uimageBuffer NAME", "imageLoad(NAME, 0).x"),
        ("", "buffer BNAME { float x[]; } NAME[2]", "NAME[1].x[0]"),
    ]
)


def fields(members):
    return "".join(f"{kind} m{n}{sizes}; " for n, (kind, sizes) in enumerate(members))


@st.composite
def blocks(draw):
    kind = draw(st.sampled_from(["uniform", "buffer", "readonly buffer"]))
    tail = f"{draw(PLAIN)} rest[];" if kind != "uniform" and draw(st.booleans()) else ""
    return "", f"{kind} BNAME {{ float first; {fields(draw(MEMBERS))}{tail} }} NAME", "NAME.first"


def assert_suggestion_runs(*words):
    program, *words = shlex.split(cli("inspect", *words).stdout.splitlines()[-1])
    assert program == "vkrun"
    cli(*words)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(st.tuples(blocks() | OPAQUE, st.booleans()), max_size=4), MEMBERS, st.booleans())
def test_for_any_interface(bindings, pushed, has_pointer):
    lines, terms = [], ["push.first", *["push.to.at[0]"] * has_pointer]
    for number, ((layout, declaration, use), is_used) in enumerate(bindings, 1):
        lines.append(
            f"layout(binding = {number}{layout}) {declaration};".replace("NAME", f"b{number}")
        )
        terms += [use.replace("NAME", f"b{number}")] * is_used
    write(
        "my kernel.comp",
        glsl_text(f"""
        #extension GL_EXT_buffer_reference : require
        struct Pair {{ T a; vec2 b; }};
        {"layout(buffer_reference) buffer Floats { float at[]; };" * has_pointer}
        layout(push_constant) uniform Push {{
            float first; {"Floats to;" * has_pointer} {fields(pushed)}
        }} push;
        layout(set = 1, binding = 0) writeonly buffer Out {{ float y; }};
        {" ".join(lines)}
        void main() {{ y = {" + ".join(terms)}; }}
    """),
    )
    assert_suggestion_runs("my kernel.comp", "-D", "T=uint")


@pytest.mark.parametrize(
    "path",
    [x for x in sorted(support.SHADERS.iterdir()) if x.suffix != ".toml" and "coop" not in x.name],
    ids=lambda path: path.name,
)
def test_for_the_gallery(path):
    support.tool("mlir-opt-22")
    support.need_module("slangpy")
    assert_suggestion_runs(path)


def test_a_pushed_size_is_that_of_its_buffer(mlir_tools):
    cli("compile", support.SHADERS / "saxpy.mlir", "-o", "saxpy.spv")
    suggested = cli("inspect", "saxpy.spv").stdout.splitlines()[-1]
    assert "64xf32=random --push a=1 --push x_size0=64 --push y_size0=64" in suggested
