"""What a module says of an image or a texel buffer, and what an entry point does with it."""

from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.usage import MEASURE, READ, WRITE, Usage
from vkrun.spirv.generated_grammar import Dim, Op
from vkrun.spirv.interface import ImageType, TexelFormat
from vkrun.spirv.module import Instruction

# The operand Sampled of OpTypeImage. The grammar has no names for its values.
USED_WITH_SAMPLER, USED_AS_STORAGE = 1, 2
_DIMENSIONS = {
    Dim.Dim1D: "1D",
    Dim.Dim2D: "2D",
    Dim.Dim3D: "3D",
    Dim.Cube: "cube",
    Dim.Buffer: "buffer",
}
_CHANNELS = {"r": 1, "rg": 2, "rgba": 4}
# In the order of SPIR-V's ImageFormat, from 1 on: the channels, the element, and its meaning.
_FORMATS = """
rgba:f32:SFLOAT rgba:f16:SFLOAT r:f32:SFLOAT rgba:u8:UNORM rgba:i8:SNORM rg:f32:SFLOAT rg:f16:SFLOAT
r:u32:B10G11R11_UFLOAT_PACK32 r:f16:SFLOAT rgba:u16:UNORM r:u32:A2B10G10R10_UNORM_PACK32
rg:u16:UNORM rg:u8:UNORM r:u16:UNORM r:u8:UNORM rgba:i16:SNORM rg:i16:SNORM rg:i8:SNORM r:i16:SNORM
r:i8:SNORM rgba:i32:SINT rgba:i16:SINT rgba:i8:SINT r:i32:SINT rg:i32:SINT rg:i16:SINT rg:i8:SINT
r:i16:SINT r:i8:SINT rgba:u32:UINT rgba:u16:UINT rgba:u8:UINT r:u32:UINT
r:u32:A2B10G10R10_UINT_PACK32 rg:u32:UINT rg:u16:UINT rg:u8:UINT r:u16:UINT r:u8:UINT r:u64:UINT
r:i64:SINT
"""
FORMATS = [
    TexelFormat(element, _CHANNELS[channels], meaning)
    for channels, element, meaning in (each.split(":") for each in _FORMATS.split())
]
_HANDS_ON = Op.Load, Op.Image, Op.SampledImage
_ACCESSES = {Op.ImageWrite: WRITE, Op.ImageRead: READ, Op.ImageQuerySize: MEASURE}


def image_type(analysis: Analysis, descriptor: Instruction) -> ImageType | None:
    if descriptor.opcode == Op.TypeSampledImage:
        descriptor = analysis.module.define(descriptor.image_type)
    if descriptor.opcode != Op.TypeImage:
        return None
    number = descriptor.image_format
    format_ = FORMATS[number - 1] if 0 < number <= len(FORMATS) else None
    dimension = _DIMENSIONS.get(descriptor.dim, "other")
    return ImageType(
        "multisampled" if descriptor.ms else dimension,
        bool(descriptor.arrayed),
        analysis.layouts.scalar(descriptor.sampled_type).name,
        format_,
        compares_depth=descriptor.depth == 1,
    )


def storage_access(usage: Usage, variable: int) -> int:
    """A load of the variable gives only the image, so its own uses say what is done."""
    bits, seen, pending = 0, {variable}, [variable]
    while pending:
        value = pending.pop()
        for user in usage.users.get(value, ()):
            derived = {user.result} if user.opcode in _HANDS_ON else usage.derived(user, value)
            if derived is None:
                bits |= _ACCESSES.get(user.opcode, READ | WRITE)
            else:
                pending += derived - seen
                seen |= derived
    return bits
