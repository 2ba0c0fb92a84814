// The hidden counter of a structured buffer, which Slang has only for Direct3D.
//
// Each call leaves a mark: it asks for the length of a member that the buffer's block lacks.
// `repairs/counters.py` turns the marks into atomics on a buffer that it adds.
extension<T, L : IBufferDataLayout> RWStructuredBuffer<T, L>
{
    [ForceInline] uint vkrun_IncrementCounter()
    {
        return spirv_asm { result : $$uint = OpArrayLength $this 1 };
    }

    [ForceInline] uint vkrun_DecrementCounter()
    {
        return spirv_asm { result : $$uint = OpArrayLength $this 2 };
    }
}
