// A column-major matrix of integers or booleans in a buffer. Slang would store it by rows.
// Reflection shows a struct with such a name as the matrix that it holds.
struct _MatrixStorage_ColMajor<T : __BuiltinType, let R : int, let C : int>
{
    vector<T, R> data[C];

    __implicit_conversion(150) [ForceInline] __init(matrix<T, R, C> m)
    {
        [ForceUnroll] for (int i = 0; i < R; i++) this[i] = m[i];
    }

    __subscript(int row) -> vector<T, C>
    {
        [ForceInline] get
        {
            vector<T, C> result;
            [ForceUnroll] for (int i = 0; i < C; i++) result[i] = data[i][row];
            return result;
        }
        [ForceInline] set { [ForceUnroll] for (int i = 0; i < C; i++) data[i][row] = newValue[i]; }
    }
}

extension<T : __BuiltinType, let R : int, let C : int> matrix<T, R, C>
{
    __implicit_conversion(150) [ForceInline] __init(_MatrixStorage_ColMajor<T, R, C> stored)
    {
        [ForceUnroll] for (int i = 0; i < R; i++) this[i] = stored[i];
    }
}
