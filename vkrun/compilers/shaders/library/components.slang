// HLSL builds a matrix from any mix of scalars, vectors and matrices, taking their components in
// order. `float2x2(a, v)` is respelled `vkrun_components<float>().then(a).then(v).shaped<2, 2>()`.
struct vkrun_Components<T : __BuiltinType, let Count : int>
{
    T values[16];

    [ForceInline] vkrun_Components<T, Count + N> followed_by<let N : int>(vector<T, N> more)
    {
        vkrun_Components<T, Count + N> longer;
        longer.values = values;
        [ForceUnroll] for (int i = 0; i < N; i++) longer.values[(Count + i) % 16] = more[i];
        return longer;
    }

    [ForceInline] vkrun_Components<T, Count + 1> then(T more)
    {
        vkrun_Components<T, Count + 1> longer;
        longer.values = values;
        longer.values[Count % 16] = more;
        return longer;
    }

#define THEN_VECTOR(N) \
    [ForceInline] vkrun_Components<T, Count + N> then(vector<T, N> more) \
    { \
        return followed_by(more); \
    }
    THEN_VECTOR(2) THEN_VECTOR(3) THEN_VECTOR(4)

#define THEN_MATRIX(R, C) \
    [ForceInline] vkrun_Components<T, Count + R * C> then(matrix<T, R, C> more) \
    { \
        vkrun_Components<T, Count + R * C> longer; \
        longer.values = values; \
        [ForceUnroll] for (int i = 0; i < R * C; i++) \
            longer.values[(Count + i) % 16] = more[i / C][i % C]; \
        return longer; \
    }
    THEN_MATRIX(2, 2) THEN_MATRIX(2, 3) THEN_MATRIX(2, 4)
    THEN_MATRIX(3, 2) THEN_MATRIX(3, 3) THEN_MATRIX(3, 4)
    THEN_MATRIX(4, 2) THEN_MATRIX(4, 3) THEN_MATRIX(4, 4)

    [ForceInline] matrix<T, R, C> shaped<let R : int, let C : int>()
    {
        static_assert(Count == R * C, "a matrix is given the wrong number of components");
        matrix<T, R, C> result;
        [ForceUnroll] for (int i = 0; i < R * C; i++) result[i / C][i % C] = values[i];
        return result;
    }
}

[ForceInline] vkrun_Components<T, 0> vkrun_components<T : __BuiltinType>() { return {}; }
