"""The extended instructions through which a kernel prints a text or reports a failed assertion."""

from vkrun.spirv.generated_grammar import DebugPrintf

# vkrun's own set, for lowered MLIR, whose text need not end a line and which has assertions.
# Stored captures contain it, so neither its name nor its numbers may change.
OWN_SET = "NonSemantic.vkrun.Messages"
MESSAGE_SETS = DebugPrintf.IMPORT_NAME, OWN_SET
PRINT_LINE, PRINT_AS_IS, FAIL = DebugPrintf.DebugPrintf, 2, 3
