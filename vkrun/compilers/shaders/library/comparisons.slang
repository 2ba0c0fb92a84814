// Slang crashes when it compares matrices, and those operators cannot be overridden. So each side
// of a comparison that may be a matrix goes through `vkrun_compared`, which gives it another type.
struct vkrun_Compared<T : __BuiltinArithmeticType, SHAPE> { matrix<T, R, C> rows; }

[ForceInline] T vkrun_compared<T>(T side) { return side; }
[ForceInline] vkrun_Compared<T, R, C> vkrun_compared<T : __BuiltinArithmeticType, SHAPE>(
    matrix<T, R, C> side)
{
    return { side };
}

#define COMPARED vkrun_Compared<T, R, C>
#define COMPARISON(OP) \
    [ForceInline] matrix<bool, R, C> operator OP<T : __BuiltinArithmeticType, SHAPE>
#define COMPARE(OP) \
    COMPARISON(OP)(COMPARED a, COMPARED b) BY_ROWS(bool, a.rows[i] OP b.rows[i]) \
    COMPARISON(OP)(COMPARED a, T b) BY_ROWS(bool, a.rows[i] OP b) \
    COMPARISON(OP)(T a, COMPARED b) BY_ROWS(bool, a OP b.rows[i])
COMPARE(==) COMPARE(!=) COMPARE(<) COMPARE(<=) COMPARE(>) COMPARE(>=)
