// For an integer i, HLSL's `i *= 0.5` multiplies in floating point. Slang would round 0.5 first.
#define COMPOUND(T, ASSIGN, OP) \
    [ForceInline] T operator ASSIGN<F : __BuiltinFloatingPointType>(inout T a, F b) \
    { \
        if (F is double) a = T(double(a) OP __realCast<double>(b)); \
        else a = T(float(a) OP __realCast<float>(b)); \
        return a; \
    } \
    [ForceInline] vector<T, N> operator ASSIGN<F : __BuiltinFloatingPointType, let N : int>( \
        inout vector<T, N> a, vector<F, N> b) \
    { \
        [ForceUnroll] for (int i = 0; i < N; i++) a[i] ASSIGN b[i]; \
        return a; \
    } \
    [ForceInline] vector<T, N> operator ASSIGN<F : __BuiltinFloatingPointType, let N : int>( \
        inout vector<T, N> a, F b) \
    { \
        return a ASSIGN vector<F, N>(b); \
    } \
    [ForceInline] matrix<T, R, C> operator ASSIGN<F : __BuiltinFloatingPointType, SHAPE>( \
        inout matrix<T, R, C> a, matrix<F, R, C> b) \
    { \
        [ForceUnroll] for (int i = 0; i < R; i++) a[i] ASSIGN b[i]; \
        return a; \
    } \
    [ForceInline] matrix<T, R, C> operator ASSIGN<F : __BuiltinFloatingPointType, SHAPE>( \
        inout matrix<T, R, C> a, F b) \
    { \
        return a ASSIGN matrix<F, R, C>(b); \
    }
#define COMPOUNDS(T) \
    COMPOUND(T, +=, +) COMPOUND(T, -=, -) COMPOUND(T, *=, *) COMPOUND(T, /=, /) COMPOUND(T, %=, %)
COMPOUNDS(int) COMPOUNDS(int16_t) COMPOUNDS(int64_t)
COMPOUNDS(uint) COMPOUNDS(uint16_t) COMPOUNDS(uint64_t)
