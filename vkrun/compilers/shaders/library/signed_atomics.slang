// In a byte-address buffer, the value's type says whether a minimum or a maximum is signed.
#define SIGNED_ATOMIC(NAME, FUNCTION, T) \
    [ForceInline] void NAME(uint offset, T value, out T original) \
    { \
        FUNCTION(__getEquivalentStructuredBuffer<T>(this)[offset / sizeof(T)], value, original); \
    } \
    [ForceInline] void NAME(uint offset, T value) { T original; NAME(offset, value, original); } \
    [ForceInline] void NAME(uint offset, T value, out u##T original) \
    { \
        T before; \
        NAME(offset, value, before); \
        original = u##T(before); \
    }

extension RWByteAddressBuffer
{
    SIGNED_ATOMIC(InterlockedMin, ::InterlockedMin, int)
    SIGNED_ATOMIC(InterlockedMax, ::InterlockedMax, int)
}
