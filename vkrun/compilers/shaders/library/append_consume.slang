// Append and consume buffers, with the same counters as other structured buffers have.
// Slang's own lose their binding if they have a register, and their counters clash.
typealias AppendStructuredBuffer<T> = RWStructuredBuffer<T>;
typealias ConsumeStructuredBuffer<T> = RWStructuredBuffer<T>;

extension<T> RWStructuredBuffer<T>
{
    [ForceInline] void Append(T value) { this[vkrun_IncrementCounter()] = value; }
    [ForceInline] T Consume() { return this[vkrun_DecrementCounter()]; }
}
