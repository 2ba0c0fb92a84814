// HLSL drops the last components of a vector, or the last rows and columns of a matrix, where a
// smaller one is wanted. The cost makes these the last conversions that Slang tries.
#define MIX_SIZES(OP, ASSIGN, TO, FROM, SWIZZLE) \
    [ForceInline] vector<T, TO> operator OP<T : __BuiltinArithmeticType>( \
        vector<T, TO> a, vector<T, FROM> b) { return a OP b.SWIZZLE; } \
    [ForceInline] vector<T, TO> operator OP<T : __BuiltinArithmeticType>( \
        vector<T, FROM> a, vector<T, TO> b) { return a.SWIZZLE OP b; } \
    [ForceInline] vector<T, TO> operator ASSIGN<T : __BuiltinArithmeticType>( \
        inout vector<T, TO> a, vector<T, FROM> b) { return a = a OP b.SWIZZLE; }

#define TRUNCATE_VECTOR(TO, FROM, SWIZZLE) \
    extension<T : __BuiltinType> vector<T, TO> \
    { \
        __implicit_conversion(900) [ForceInline] __init(vector<T, FROM> v) { return v.SWIZZLE; } \
    } \
    MIX_SIZES(+, +=, TO, FROM, SWIZZLE) MIX_SIZES(-, -=, TO, FROM, SWIZZLE) \
    MIX_SIZES(*, *=, TO, FROM, SWIZZLE) MIX_SIZES(/, /=, TO, FROM, SWIZZLE)
TRUNCATE_VECTOR(3, 4, xyz) TRUNCATE_VECTOR(2, 3, xy) TRUNCATE_VECTOR(2, 4, xy)

// A vector becomes a scalar only by a cast. Slang would otherwise take the scalar overload of a
// function for vectors of two sizes.
#define CAST_TO_SCALAR(T) \
    extension T { [ForceInline] __init<let N : int>(vector<T, N> v) { return v[0]; } }
CAST_TO_SCALAR(float) CAST_TO_SCALAR(half) CAST_TO_SCALAR(double)
CAST_TO_SCALAR(int) CAST_TO_SCALAR(uint)

#define TRUNCATE_MATRIX(R, C, FROM_R, FROM_C) \
    extension<T : __BuiltinType> matrix<T, R, C> \
    { \
        __implicit_conversion(900) [ForceInline] __init(matrix<T, FROM_R, FROM_C> m) \
        { \
            [ForceUnroll] for (int i = 0; i < R * C; i++) this[i / C][i % C] = m[i / C][i % C]; \
        } \
    }
TRUNCATE_MATRIX(3, 3, 4, 4) TRUNCATE_MATRIX(3, 4, 4, 4) TRUNCATE_MATRIX(4, 3, 4, 4)
TRUNCATE_MATRIX(2, 2, 3, 3) TRUNCATE_MATRIX(2, 2, 4, 4)

// Slang fills a matrix of integers only from a scalar of the same type.
extension<T : __BuiltinIntegerType, let R : int, let C : int> matrix<T, R, C>
{
    __implicit_conversion(900) [ForceInline] __init(int x) { return This(T(x)); }
}
