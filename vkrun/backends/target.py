"""What a kernel may ask of a device."""

from collections.abc import Mapping
from typing import NamedTuple

from vkrun.spirv.interface import CooperativeMatrix

Triple = tuple[int, int, int]


class Target(NamedTuple):
    """The features and limits of a device, as one backend opens it."""

    spirv_version: tuple[int, int]
    capabilities: frozenset[str]  # SPIR-V capabilities and extensions.
    lacking: Mapping[str, str]  # For each capability that it lacks, the feature that gives that.
    features: frozenset[str]
    cooperative_matrices: tuple[CooperativeMatrix, ...]
    emulates: bool  # Whether vkrun should stand in for a feature, since no backend does better.
    waits_at_fences: bool  # Whether it takes an atomic that orders memory for a barrier.
    widens_subgroup_barriers: bool  # Whether the whole workgroup waits at one.
    subgroup_size: int
    subgroup_sizes: tuple[int, ...]  # Those that a kernel can require.
    max_sized_subgroups: int  # In a workgroup that is promised that size; 0 if none can be.
    max_grid: Triple
    max_local_size: Triple
    max_invocations: int
    max_workgroup_bytes: int
    max_push_bytes: int
    max_storage_buffers: int
    max_storage_bytes: int
    max_uniform_buffers: int
    max_uniform_bytes: int
    max_textures: Mapping[str, int]  # By the end of the limit's name, such as "Samplers".
    max_allocation_bytes: int
    offset_alignment: int
