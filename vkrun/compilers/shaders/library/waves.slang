// Wave and quad intrinsics that Slang gets wrong, or has only with an extension.
[ForceInline] bool vkrun_has_lane(uint4 mask, uint lane)
{
    return (mask[lane / 32] >> lane % 32 & 1) != 0;
}

#define EACH_ACTIVE_LANE(lane) \
    uint4 active = WaveActiveBallot(true); \
    for (uint lane = 0; lane < WaveGetLaneCount(); lane++) if (vkrun_has_lane(active, lane))

#define MATCH(PARAMETERS, TYPE) \
    [OverloadRank(100)] [ForceInline] uint4 WaveMatch<PARAMETERS>(TYPE x) \
    { \
        uint4 mask = 0; \
        EACH_ACTIVE_LANE(lane) \
            mask[lane / 32] |= uint(all(WaveReadLaneAt(x, lane) == x)) << lane % 32; \
        return mask; \
    }
#define SCALAR(KIND) T : KIND
#define VECTOR(KIND) T : KIND, let N : int
#define VECTOR_TYPE vector<T, N>
MATCH(SCALAR(__BuiltinArithmeticType), T) MATCH(VECTOR(__BuiltinArithmeticType), VECTOR_TYPE)

#define MULTI_PREFIX(NAME, KIND, OP, FIRST) \
    [OverloadRank(100)] [ForceInline] T NAME<SCALAR(KIND)>(T x, uint4 mask) \
    { \
        T result = T(FIRST); \
        EACH_ACTIVE_LANE(lane) \
        { \
            T other = WaveReadLaneAt(x, lane); \
            if (lane < WaveGetLaneIndex() && vkrun_has_lane(mask, lane)) result = result OP other; \
        } \
        return result; \
    } \
    [OverloadRank(100)] [ForceInline] vector<T, N> NAME<VECTOR(KIND)>(vector<T, N> x, uint4 mask) \
    { \
        [ForceUnroll] for (int i = 0; i < N; i++) x[i] = NAME(x[i], mask); \
        return x; \
    } \
    [OverloadRank(100)] [ForceInline] matrix<T, R, N> NAME<VECTOR(KIND), let R : int>( \
        matrix<T, R, N> x, uint4 mask) \
    { \
        [ForceUnroll] for (int i = 0; i < R; i++) x[i] = NAME(x[i], mask); \
        return x; \
    }
MULTI_PREFIX(WaveMultiPrefixSum, __BuiltinArithmeticType, +, 0)
MULTI_PREFIX(WaveMultiPrefixProduct, __BuiltinArithmeticType, *, 1)
MULTI_PREFIX(WaveMultiPrefixBitAnd, __BuiltinIntegerType, &, -1)
MULTI_PREFIX(WaveMultiPrefixBitOr, __BuiltinIntegerType, |, 0)
MULTI_PREFIX(WaveMultiPrefixBitXor, __BuiltinIntegerType, ^, 0)

[OverloadRank(100)] [ForceInline] uint WaveMultiPrefixCountBits(bool x, uint4 mask)
{
    return WaveMultiPrefixSum(uint(x), mask);
}

// HLSL compares each component apart, where Slang gives one answer for all.
[OverloadRank(100)] [ForceInline]
vector<bool, N> WaveActiveAllEqual<VECTOR(__BuiltinType)>(vector<T, N> x)
{
    vector<bool, N> result;
    [ForceUnroll] for (int i = 0; i < N; i++) result[i] = WaveActiveAllEqual(x[i]);
    return result;
}

[OverloadRank(100)] [ForceInline]
matrix<bool, R, N> WaveActiveAllEqual<VECTOR(__BuiltinType), let R : int>(matrix<T, R, N> x)
{
    matrix<bool, R, N> result;
    [ForceUnroll] for (int i = 0; i < R; i++) result[i] = WaveActiveAllEqual(x[i]);
    return result;
}

// Slang crashes on a matrix that crosses a quad.
#define ACROSS_QUAD(NAME, PARAMETERS, ARGUMENTS) \
    [OverloadRank(100)] [ForceInline] \
    matrix<T, R, N> NAME<VECTOR(__BuiltinType), let R : int> PARAMETERS \
    { \
        [ForceUnroll] for (int i = 0; i < R; i++) x[i] = NAME ARGUMENTS; \
        return x; \
    }
ACROSS_QUAD(QuadReadAcrossX, (matrix<T, R, N> x), (x[i]))
ACROSS_QUAD(QuadReadAcrossY, (matrix<T, R, N> x), (x[i]))
ACROSS_QUAD(QuadReadAcrossDiagonal, (matrix<T, R, N> x), (x[i]))
ACROSS_QUAD(QuadReadLaneAt, (matrix<T, R, N> x, uint lane), (x[i], lane))

#define QUAD_VOTE(NAME, OP) \
    [OverloadRank(100)] [ForceInline] bool NAME(bool x) \
    { \
        uint pair = uint(x) OP QuadReadAcrossX(uint(x)); \
        return (pair OP QuadReadAcrossY(pair)) != 0; \
    }
QUAD_VOTE(QuadAny, |) QUAD_VOTE(QuadAll, &)
