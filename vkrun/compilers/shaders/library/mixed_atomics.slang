// Atomics whose operands differ in sign. The destination's type decides what they do.
#define MIXED(NAME, T, OTHER) \
    [ForceInline] void NAME(__ref T place, OTHER value) { NAME(place, T(value)); } \
    MIXED_WITH_RESULT(NAME, T, OTHER, T) MIXED_WITH_RESULT(NAME, T, T, OTHER) \
    MIXED_WITH_RESULT(NAME, T, OTHER, OTHER)
#define MIXED_WITH_RESULT(NAME, T, VALUE, RESULT) \
    [ForceInline] void NAME(__ref T place, VALUE value, out RESULT original) \
    { \
        T before; \
        NAME(place, T(value), before); \
        original = RESULT(before); \
    }
#define MIXED_SIGNS(NAME) MIXED(NAME, int, uint) MIXED(NAME, uint, int)
MIXED_SIGNS(InterlockedAdd) MIXED_SIGNS(InterlockedMin) MIXED_SIGNS(InterlockedMax)
MIXED_SIGNS(InterlockedAnd) MIXED_SIGNS(InterlockedOr) MIXED_SIGNS(InterlockedXor)
MIXED_SIGNS(InterlockedExchange)
