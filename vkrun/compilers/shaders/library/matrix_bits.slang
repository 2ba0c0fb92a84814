// The bit functions of matrices, which Slang lacks.
#define BITS(NAME, RESULT, T) \
    [ForceInline] matrix<RESULT, R, C> NAME<SHAPE>(matrix<T, R, C> x) BY_ROWS(RESULT, NAME(x[i]))
#define BIT_FUNCTIONS(T) \
    BITS(countbits, uint, T) BITS(firstbitlow, uint, T) BITS(firstbithigh, uint, T) \
    BITS(reversebits, T, T)
BIT_FUNCTIONS(int) BIT_FUNCTIONS(int16_t) BIT_FUNCTIONS(int64_t)
BIT_FUNCTIONS(uint) BIT_FUNCTIONS(uint16_t) BIT_FUNCTIONS(uint64_t)
