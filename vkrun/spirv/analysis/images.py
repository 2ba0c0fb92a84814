"""What a module says of an image or a texel buffer, and what an entry point does with it."""

import re

from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.usage import MEASURE, READ, WRITE, Usage
from vkrun.spirv.generated_grammar import Dim, ImageFormat, Op
from vkrun.spirv.interface import ImageType, TexelFormat
from vkrun.spirv.module import Instruction, names_of

# The operand Sampled of OpTypeImage. The grammar has no names for its values.
USED_WITH_SAMPLER, USED_AS_STORAGE = 1, 2
_DIMENSIONS = {
    Dim.Dim1D: "1D",
    Dim.Dim2D: "2D",
    Dim.Dim3D: "3D",
    Dim.Cube: "cube",
    Dim.Buffer: "buffer",
}
_PACKED_FORMATS = {
    ImageFormat.R11fG11fB10f: "B10G11R11_UFLOAT_PACK32",
    ImageFormat.Rgb10A2: "A2B10G10R10_UNORM_PACK32",
    ImageFormat.Rgb10a2ui: "A2B10G10R10_UINT_PACK32",
}
# By the end of any other format's name: the kind of its elements, and their meaning.
_MEANINGS = {"f": "f SFLOAT", "": "u UNORM", "Snorm": "i SNORM", "i": "i SINT", "ui": "u UINT"}
_FORWARDING_OPS = Op.Load, Op.Image, Op.SampledImage
_ACCESSES = {Op.ImageWrite: WRITE, Op.ImageRead: READ, Op.ImageQuerySize: MEASURE}


def texel_format(number: int) -> TexelFormat | None:
    """Return the layout that an ImageFormat stands for, or None if it is unknown."""
    if number in _PACKED_FORMATS:
        return TexelFormat("u32", 1, _PACKED_FORMATS[number])
    if not (name := re.fullmatch(r"(\D+)(\d+)(\D*)", names_of(ImageFormat).get(number, ""))):
        return None
    kind, meaning = _MEANINGS[name[3]].split()
    return TexelFormat(kind + name[2], len(name[1]), meaning)


def image_type(analysis: Analysis, descriptor: Instruction) -> ImageType | None:
    if descriptor.opcode == Op.TypeSampledImage:
        descriptor = analysis.module.define(descriptor.image_type)
    if descriptor.opcode != Op.TypeImage:
        return None
    dimension = _DIMENSIONS.get(descriptor.dim, "other")
    return ImageType(
        "multisampled" if descriptor.ms else dimension,
        bool(descriptor.arrayed),
        analysis.layouts.scalar(descriptor.sampled_type).name,
        texel_format(descriptor.image_format),
        compares_depth=descriptor.depth == 1,
    )


def storage_access(usage: Usage, variable: int) -> int:
    """Return the READ, WRITE and MEASURE bits of an image, from the uses of its loads."""
    bits = 0
    for user, _ in usage.final_uses(variable, also_through=_FORWARDING_OPS):
        bits |= _ACCESSES.get(user.opcode, READ | WRITE)
    return bits
