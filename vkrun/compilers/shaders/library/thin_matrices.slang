// Matrices of one row or one column, which SPIR-V lacks and Slang refuses.
//
// A column is a vector, and a 1x1 matrix is a scalar: both lie in memory as those do. A second
// subscript works on them since a scalar gets one. A row is a struct, since its first subscript
// gives all of it, and since each of its columns starts a register in a constant buffer.
#define ACCESSORS(PLACE) \
    { [ForceInline] get { return PLACE; } [ForceInline] set { PLACE = newValue; } }
#define ELEMENT(ZERO_BASED, ONE_BASED, PLACE) \
    property T ZERO_BASED ACCESSORS(PLACE) property T ONE_BASED ACCESSORS(PLACE)

extension<T : __BuiltinType> T
{
    __subscript(int i) -> T ACCESSORS(this)
    ELEMENT(_m00, _11, this)
}

extension<T : __BuiltinType, let N : int> vector<T, N>
{
    __implicit_conversion(150) [ForceInline] __init(_Array_Row<T, N> m) { return m[0]; }
    ELEMENT(_m00, _11, this[0]) ELEMENT(_m10, _21, this[1])
    ELEMENT(_m20, _31, this[2]) ELEMENT(_m30, _41, this[3])
}

// Reflection shows a struct with such a name as its one member.
struct _Array_Row<T : __BuiltinType, let N : int>
{
    T data[N];

    __implicit_conversion(150) [ForceInline] __init(vector<T, N> row)
    {
        [ForceUnroll] for (int i = 0; i < N; i++) data[i] = row[i];
    }

    __implicit_conversion(300) [ForceInline] __init(T x) { this = This(vector<T, N>(x)); }
    [ForceInline] __init(T x, T y) { data[0] = x; data[1] = y; }
    [ForceInline] __init(T x, T y, T z) { data[0] = x; data[1] = y; data[2 % N] = z; }
    [ForceInline] __init(T x, T y, T z, T w)
    {
        data[0] = x; data[1] = y; data[2 % N] = z; data[3 % N] = w;
    }

    __subscript(int row) -> vector<T, N>
    {
        [ForceInline] get
        {
            vector<T, N> result;
            [ForceUnroll] for (int i = 0; i < N; i++) result[i] = data[i];
            return result;
        }
        [ForceInline] set { this = This(newValue); }
    }

    ELEMENT(_m00, _11, data[0]) ELEMENT(_m01, _12, data[1])
    ELEMENT(_m02, _13, data[2]) ELEMENT(_m03, _14, data[3])
}

#define ROW(T) _Array_Row<T, N>
#define THIN_TYPES(NAME, T) \
    typealias NAME##1x1 = T; \
    typealias NAME##1x2 = _Array_Row<T, 2>; typealias NAME##2x1 = vector<T, 2>; \
    typealias NAME##1x3 = _Array_Row<T, 3>; typealias NAME##3x1 = vector<T, 3>; \
    typealias NAME##1x4 = _Array_Row<T, 4>; typealias NAME##4x1 = vector<T, 4>;
THIN_TYPES(bool, bool) THIN_TYPES(half, half) THIN_TYPES(float, float) THIN_TYPES(double, double)
THIN_TYPES(int, int) THIN_TYPES(int16_t, int16_t) THIN_TYPES(int32_t, int)
THIN_TYPES(int64_t, int64_t)
THIN_TYPES(uint, uint) THIN_TYPES(uint16_t, uint16_t) THIN_TYPES(uint32_t, uint)
THIN_TYPES(uint64_t, uint64_t) THIN_TYPES(float16_t, half) THIN_TYPES(float32_t, float)
THIN_TYPES(float64_t, double)

#define ANY T : __BuiltinType, let N : int
#define NUMBER T : __BuiltinArithmeticType, let N : int
#define SIGNED T : __BuiltinSignedArithmeticType, let N : int
#define INTEGER T : __BuiltinIntegerType, let N : int
#define FLOAT T : __BuiltinFloatingPointType, let N : int

[ForceInline] vector<T, N> transpose<ANY>(ROW(T) m) { return m[0]; }
[ForceInline] ROW(T) transpose<ANY>(vector<T, N> m) { return m; }
[ForceInline] T transpose<T : __BuiltinType>(T m) { return m; }
[ForceInline] T determinant<T : __BuiltinFloatingPointType>(T m) { return m; }
[ForceInline] bool any<ANY>(ROW(T) m) { return any(m[0]); }
[ForceInline] bool all<ANY>(ROW(T) m) { return all(m[0]); }

// What follows does to a row what Slang does to a vector.
#define UNARY(KIND, RESULT, NAME) \
    [ForceInline] ROW(RESULT) NAME<KIND>(ROW(T) a) { return NAME(a[0]); }
#define BINARY(KIND, NAME) \
    [ForceInline] ROW(T) NAME<KIND>(ROW(T) a, ROW(T) b) { return NAME(a[0], b[0]); }
#define TERNARY(KIND, NAME) \
    [ForceInline] ROW(T) NAME<KIND>(ROW(T) a, ROW(T) b, ROW(T) c) { return NAME(a[0], b[0], c[0]); }
#define OPERATOR(KIND, RESULT, OP) \
    [ForceInline] ROW(RESULT) operator OP<KIND>(ROW(T) a, ROW(T) b) { return a[0] OP b[0]; } \
    [ForceInline] ROW(RESULT) operator OP<KIND>(ROW(T) a, T b) { return a OP ROW(T)(b); } \
    [ForceInline] ROW(RESULT) operator OP<KIND>(T a, ROW(T) b) { return ROW(T)(a) OP b; }
#define REAL(NAME) UNARY(FLOAT, T, NAME)

OPERATOR(NUMBER, T, +) OPERATOR(NUMBER, T, -) OPERATOR(NUMBER, T, *) OPERATOR(NUMBER, T, /)
OPERATOR(FLOAT, T, %) OPERATOR(INTEGER, T, %) OPERATOR(INTEGER, T, &) OPERATOR(INTEGER, T, |)
OPERATOR(INTEGER, T, ^) OPERATOR(INTEGER, T, <<) OPERATOR(INTEGER, T, >>)
OPERATOR(NUMBER, bool, ==) OPERATOR(NUMBER, bool, !=) OPERATOR(NUMBER, bool, <)
OPERATOR(NUMBER, bool, <=) OPERATOR(NUMBER, bool, >) OPERATOR(NUMBER, bool, >=)
[ForceInline] __prefix ROW(T) operator -<NUMBER>(ROW(T) a) { return -a[0]; }
[ForceInline] __prefix ROW(T) operator ~<INTEGER>(ROW(T) a) { return ~a[0]; }

REAL(abs) REAL(acos) REAL(asin) REAL(atan) REAL(ceil) REAL(cos) REAL(cosh) REAL(degrees) REAL(exp)
REAL(exp2) REAL(floor) REAL(frac) REAL(log) REAL(log10) REAL(log2) REAL(radians) REAL(rcp)
REAL(round) REAL(rsqrt) REAL(saturate) REAL(sin) REAL(sinh) REAL(sqrt) REAL(tan) REAL(tanh)
REAL(trunc) UNARY(INTEGER, T, abs) UNARY(SIGNED, int, sign)
UNARY(FLOAT, bool, isfinite) UNARY(FLOAT, bool, isinf) UNARY(FLOAT, bool, isnan)
BINARY(FLOAT, atan2) BINARY(FLOAT, fmod) BINARY(FLOAT, ldexp) BINARY(FLOAT, pow) BINARY(FLOAT, step)
BINARY(FLOAT, min) BINARY(INTEGER, min) BINARY(FLOAT, max) BINARY(INTEGER, max)
TERNARY(FLOAT, clamp) TERNARY(INTEGER, clamp) TERNARY(FLOAT, mad) TERNARY(INTEGER, mad)
TERNARY(FLOAT, fma) TERNARY(FLOAT, lerp) TERNARY(FLOAT, smoothstep)

[ForceInline] ROW(T) select<ANY>(ROW(bool) test, ROW(T) a, ROW(T) b)
{
    return select(test[0], a[0], b[0]);
}

[ForceInline] ROW(bool) and<let N : int>(ROW(bool) a, ROW(bool) b) { return and(a[0], b[0]); }
[ForceInline] ROW(bool) or<let N : int>(ROW(bool) a, ROW(bool) b) { return or(a[0], b[0]); }

#define REINTERPRET_ROW(NAME, RESULT, A, B, C) \
    [ForceInline] ROW(RESULT) NAME<let N : int>(ROW(A) a) { return NAME(a[0]); } \
    [ForceInline] ROW(RESULT) NAME<let N : int>(ROW(B) a) { return NAME(a[0]); } \
    [ForceInline] ROW(RESULT) NAME<let N : int>(ROW(C) a) { return NAME(a[0]); }
REINTERPRET_ROW(asfloat, float, float, int, uint) REINTERPRET_ROW(asint, int, float, int, uint)
REINTERPRET_ROW(asuint, uint, float, int, uint)

#define PRODUCTS(KIND) \
    [ForceInline] ROW(T) mul<KIND>(T a, ROW(T) b) { return a * b[0]; } \
    [ForceInline] ROW(T) mul<KIND>(ROW(T) a, T b) { return a[0] * b; } \
    [ForceInline] T mul<KIND>(ROW(T) a, vector<T, N> b) { return dot(a[0], b); } \
    [ForceInline] ROW(T) mul<KIND, let K : int>(_Array_Row<T, K> a, matrix<T, K, N> b) \
    { \
        return mul(a[0], b); \
    } \
    [ForceInline] matrix<T, K, N> mul<KIND, let K : int>(vector<T, K> a, ROW(T) b) \
    { \
        matrix<T, K, N> result; \
        [ForceUnroll] for (int i = 0; i < K; i++) result[i] = a[i] * b[0]; \
        return result; \
    }
PRODUCTS(FLOAT) PRODUCTS(INTEGER)
