"""Images, texel buffers and samplers: what an array means as one."""

from collections.abc import Mapping, Sequence

from vkrun.backends.protocol import Sampling, Texture
from vkrun.base.errors import InputError, quoted
from vkrun.runtime.arguments.memref import Span, element_of
from vkrun.spirv.interface import Binding, ImageType, TexelFormat

_FILTERS, _ADDRESSES = ("nearest", "linear"), ("clamp", "repeat", "mirror", "border")
# By the kind of number that the kernel sees, and the element of the array.
_MEANINGS = {
    "f": {
        "f32": "SFLOAT",
        "f16": "SFLOAT",
        "u8": "UNORM",
        "u16": "UNORM",
        "i8": "SNORM",
        "i16": "SNORM",
    },
    "i": dict.fromkeys(["i8", "i16", "i32", "i64"], "SINT"),
    "u": dict.fromkeys(["u8", "u16", "u32", "u64"], "UINT"),
}


def texture_of(image: ImageType, span: Span, what: str) -> Texture:
    element, shape = element_of(span.format, what) or "u8", span.shape
    given = f"{what} is {'x'.join([*map(str, shape), element])}"
    if len(shape) not in (len(image.axes), len(image.axes) + 1) or 0 in shape:
        axes = "x".join(image.axes)
        raise InputError(f"{given}; a {image} takes {axes} or {axes}xC, none of them 0")
    sizes = dict(zip([*image.axes, "C"], shape, strict=False))
    channels, meanings = sizes.get("C", 1), _MEANINGS.get(image.sampled[0], {})
    if image.format and image.format[:2] != (element, channels):
        raise InputError(
            f"{given}; the kernel's format has {image.format.channels} of "
            f"{image.format.element} in each texel"
        )
    if not image.format and (element not in meanings or channels > 4):
        raise InputError(f"{given}; a {image} has up to 4 channels of: {', '.join(meanings)}")
    if channels == 3:
        raise InputError(f"{given}; no device has 3 channels, so a Buffer needs a fourth")
    if image.dimension == "cube" and (
        sizes["L"] % 6 or sizes["H"] != sizes["W"] or (sizes["L"] > 6 and not image.arrayed)
    ):
        raise InputError(f"{given}; a cube has six square faces")
    format_ = image.format or TexelFormat(element, channels, meanings[element])
    extent = sizes.get("W") or sizes["N"], sizes.get("H", 1), sizes.get("D", 1)
    return Texture(image.dimension, image.arrayed, format_, extent, sizes.get("L", 1))


def chosen_samplers(
    bindings: Sequence[Binding], given: Mapping[object, str] | str | None
) -> dict[tuple[int, int], Sampling]:
    """Return the settings of each sampler, by set and binding.

    A key of `given` is a name, a position, SET.BINDING, or None for all other samplers.
    """
    if not (given is None or isinstance(given, (str, Mapping))):
        raise InputError('samplers takes a dict, such as {"photo": "linear,repeat"}')
    named = {None: given} if isinstance(given, str) else dict(given or {})
    sampled = [each for each in bindings if "sampler" in each.kind]
    if named and not sampled:
        raise InputError("the kernel has no sampler")
    chosen = {(each.set, each.binding): _sampling(named.get(None, "nearest")) for each in sampled}
    positions = [x for x in bindings if x.kind != "sampler" for _ in range(x.array_size or 1)]
    for key, text in named.items():
        matches = [
            each
            for each in sampled
            if str(key) in (*each.names, f"{each.set}.{each.binding}")
            or str(key) in [str(n) for n, other in enumerate(positions) if other is each]
        ]
        if key is not None and len(matches) != 1:
            known = ", ".join(each.name or f"{each.set}.{each.binding}" for each in sampled)
            raise InputError(f"the kernel has no sampler {quoted(str(key))}; it has: {known}")
        chosen |= {(each.set, each.binding): _sampling(text) for each in matches if key is not None}
    # A border has the kind of number that its image has.
    apart = [each.image for each in bindings if each.kind == "sampled_image"]
    for each in sampled:
        images = [each.image] if each.image else apart
        is_integer = all(image and image.sampled[0] != "f" for image in images)
        place = each.set, each.binding
        chosen[place] = chosen[place]._replace(is_integer=is_integer)
    return chosen


def _sampling(text: str) -> Sampling:
    filter_, _, address = (part.strip() for part in str(text).partition(","))
    if filter_ not in _FILTERS or (address or "clamp") not in _ADDRESSES:
        raise InputError(
            f"a sampler is {' or '.join(_FILTERS)}, and then perhaps one of "
            f"{', '.join(_ADDRESSES)}, as in linear,repeat; got {quoted(str(text))}"
        )
    return Sampling(filter_, address or "clamp")
