// HLSL's `(S)x` fills every member of a struct with the scalar x, where Slang fills only the first.
// The operand of each cast to a struct goes through this function, so that such a cast is refused.
[ForceInline] T vkrun_struct_operand<T>(T operand) { return operand; }

[ForceInline] T vkrun_struct_operand<T : __BuiltinType>(T operand)
{
    static_assert(sizeof(T) == 0, "Slang can cast only 0 to a struct: set its members, or use DXC");
    return operand;
}
