"""Making the lanes of a subgroup reconverge after a branch.

Without one of these modes, Vulkan promises that only where the whole workgroup goes the same way.
"""

from collections.abc import Container

from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import ExecutionMode
from vkrun.spirv.parsing import parse

# By device feature, the strongest first: the execution mode and its extension.
MODES = {
    "shaderMaximalReconvergence": (
        ExecutionMode.MaximallyReconvergesKHR,
        "SPV_KHR_maximal_reconvergence",
    ),
    "shaderSubgroupUniformControlFlow": (
        ExecutionMode.SubgroupUniformControlFlowKHR,
        "SPV_KHR_subgroup_uniform_control_flow",
    ),
}


def is_offered(features: Container[str]) -> bool:
    return any(feature in features for feature in MODES)


def with_reconvergence(code: bytes, features: Container[str]) -> bytes:
    """Return the module with the strongest mode that these features allow, if there is one."""
    for feature, (mode, extension) in MODES.items():
        if feature in features:
            builder = ModuleBuilder(parse(code))
            builder.add_extension(extension)
            builder.add_execution_mode(mode)
            return builder.finish().to_bytes()
    return code
