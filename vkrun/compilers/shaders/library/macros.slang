// What the other parts share.
#define SHAPE let R : int, let C : int
#define BY_ROWS(RESULT, ROW) \
    { \
        matrix<RESULT, R, C> result; \
        [ForceUnroll] for (int i = 0; i < R; i++) result[i] = ROW; \
        return result; \
    }
