// Intrinsics that Slang computes wrongly, crashes on, or declares with other parameters.

// The products are summed as floats, so they may pass the largest half.
[OverloadRank(100)] [ForceInline] float dot2add(half2 a, half2 b, float sum)
{
    return dot(float2(a), float2(b)) + sum;
}

[OverloadRank(100)]
[ForceInline] vector<T, 4> dst<T : __BuiltinArithmeticType>(vector<T, 4> a, vector<T, 4> b)
{
    return vector<T, 4>(T(1), a.y * b.y, a.z, b.w);
}

// HLSL gives the exponent as a float.
[ForceInline] T frexp<T : __BuiltinFloatingPointType>(T x, out T exponent)
{
    int whole;
    T fraction = frexp(x, whole);
    exponent = T(whole);
    return fraction;
}

[ForceInline] vector<T, N> frexp<T : __BuiltinFloatingPointType, let N : int>(
    vector<T, N> x, out vector<T, N> exponent)
{
    [ForceUnroll] for (int i = 0; i < N; i++) x[i] = frexp(x[i], exponent[i]);
    return x;
}

[ForceInline] matrix<T, R, C> frexp<T : __BuiltinFloatingPointType, SHAPE>(
    matrix<T, R, C> x, out matrix<T, R, C> exponent)
{
    [ForceUnroll] for (int i = 0; i < R; i++) x[i] = frexp(x[i], exponent[i]);
    return x;
}

// Vulkan looks for bits only in 32-bit integers.
#define FIRST_BIT_LOW(T) \
    [ForceInline] uint firstbitlow(T x) { return firstbitlow(uint(x)); } \
    [ForceInline] vector<uint, N> firstbitlow<let N : int>(vector<T, N> x) \
    { \
        return firstbitlow(vector<uint, N>(x)); \
    }
FIRST_BIT_LOW(int16_t) FIRST_BIT_LOW(uint16_t)

// Slang would count the bits of the sign's extension as well.
[ForceInline] uint countbits(int16_t x) { return countbits(uint16_t(x)); }
[OverloadRank(100)] [ForceInline] vector<uint, N> countbits<let N : int>(vector<int16_t, N> x)
{
    return countbits(vector<uint16_t, N>(x));
}

#define UNSIGNED_SIGN(T) \
    [ForceInline] int sign(T x) { return int(x != 0); } \
    [ForceInline] vector<int, N> sign<let N : int>(vector<T, N> x) \
    { \
        return vector<int, N>(x != 0); \
    } \
    [ForceInline] matrix<int, R, C> sign<SHAPE>(matrix<T, R, C> x) \
    BY_ROWS(int, sign(x[i]))
UNSIGNED_SIGN(uint16_t) UNSIGNED_SIGN(uint) UNSIGNED_SIGN(uint64_t)

// Slang's own need a device with 16-bit types.
[OverloadRank(100)] [ForceInline] uint f32tof16(float x)
{
    return spirv_asm { result : $$uint = OpExtInst glsl450 PackHalf2x16 $(float2(x, 0)) };
}

[OverloadRank(100)] [ForceInline] float f16tof32(uint x)
{
    float2 both = spirv_asm { result : $$float2 = OpExtInst glsl450 UnpackHalf2x16 $x };
    return both.x;
}

#define BY_LANES(NAME, RESULT, T) \
    [OverloadRank(100)] [ForceInline] vector<RESULT, N> NAME<let N : int>(vector<T, N> x) \
    { \
        vector<RESULT, N> result; \
        [ForceUnroll] for (int i = 0; i < N; i++) result[i] = NAME(x[i]); \
        return result; \
    } \
    [ForceInline] matrix<RESULT, R, C> NAME<SHAPE>(matrix<T, R, C> x) BY_ROWS(RESULT, NAME(x[i]))
BY_LANES(f32tof16, uint, float) BY_LANES(f16tof32, float, uint)

[ForceInline] vector<double, N> asdouble<let N : int>(vector<uint, N> low, vector<uint, N> high)
{
    vector<double, N> result;
    [ForceUnroll] for (int i = 0; i < N; i++) result[i] = asdouble(low[i], high[i]);
    return result;
}

[ForceInline] void asuint<let N : int>(
    vector<double, N> x, out vector<uint, N> low, out vector<uint, N> high)
{
    [ForceUnroll] for (int i = 0; i < N; i++) asuint(x[i], low[i], high[i]);
}

[ForceInline] matrix<double, R, C> asdouble<SHAPE>(
    matrix<uint, R, C> low, matrix<uint, R, C> high)
BY_ROWS(double, asdouble(low[i], high[i]))

[ForceInline] void asuint<SHAPE>(
    matrix<double, R, C> x, out matrix<uint, R, C> low, out matrix<uint, R, C> high)
{
    [ForceUnroll] for (int i = 0; i < R; i++) asuint(x[i], low[i], high[i]);
}

[ForceInline] uint2 AddUint64(uint2 a, uint2 b) { return a + b + uint2(0, uint(a.x + b.x < a.x)); }
[ForceInline] uint4 AddUint64(uint4 a, uint4 b)
{
    return uint4(AddUint64(a.xy, b.xy), AddUint64(a.zw, b.zw));
}

// Sums the differences between four bytes and each run of four in eight. A zero byte is left out.
[OverloadRank(100)] [ForceInline] uint4 msad4(uint reference, uint2 source, uint4 sums)
{
    [ForceUnroll] for (int i = 0; i < 16; i++)
    {
        int run = i / 4, byte = i % 4;
        int wanted = int(reference >> 8 * byte & 255);
        int given = int(source[(run + byte) / 4] >> 8 * ((run + byte) % 4) & 255);
        sums[run] += wanted == 0 ? 0 : abs(wanted - given);
    }
    return sums;
}

// The functions of matrices that Slang lacks or crashes on.
#define LOGIC(NAME) \
    [ForceInline] matrix<bool, R, C> NAME<SHAPE>(matrix<bool, R, C> a, matrix<bool, R, C> b) \
    BY_ROWS(bool, NAME(a[i], b[i]))
LOGIC(and) LOGIC(or)

#define REINTERPRET(NAME, RESULT, T) \
    [OverloadRank(100)] [ForceInline] matrix<RESULT, R, C> NAME<SHAPE>(matrix<T, R, C> x) \
    BY_ROWS(RESULT, NAME(x[i]))
REINTERPRET(asint16, int16_t, half) REINTERPRET(asint16, int16_t, uint16_t)
REINTERPRET(asuint16, uint16_t, int16_t)
