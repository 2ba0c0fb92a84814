"""Which variables may differ between the invocations of a workgroup."""

from tests.support import glsl
from vkrun.spirv.analysis.divergence import Divergence
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.parsing import parse

SOURCE = """
layout(binding = 0) buffer B { uint b[]; };
void main() {
  uint lane = gl_LocalInvocationID.x, same_group = gl_WorkGroupID.x;
  uint same_load = b[same_group], own_load = b[lane], own_ticket = atomicAdd(b[0], 1);
  uint own_choice = 0, same_choice = 0, own_count = 0, same_count = 0;
  if (lane > 2) own_choice = 1;
  if (same_load > 2) same_choice = 1;
  while (own_count < lane) own_count++;
  while (same_count < same_load) same_count++;
}
"""


def test_data_and_control_both_carry_divergence():
    analysis = Analysis(module := parse(glsl(SOURCE, local_size=8)))
    found = Divergence(analysis, KernelModule(analysis).entry.function)
    names = {module.name(x.result): x.result in found.values for x in module.find(Op.Variable)}
    judged = {name: x for name, x in names.items() if name and name.startswith(("own_", "same_"))}
    assert judged == {name: name.startswith("own_") for name in judged}
    assert len(judged) == 8
