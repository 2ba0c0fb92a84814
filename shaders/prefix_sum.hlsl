// The running sums of each block of WIDTH numbers, in place.
#ifndef WIDTH
#define WIDTH 64
#endif

RWStructuredBuffer<int> x : register(u0);
groupshared int sums[WIDTH];

[numthreads(WIDTH, 1, 1)]
void prefix_sum(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
    sums[lane] = x[id.x];
    for (uint step = 1; step < WIDTH; step *= 2) {
        GroupMemoryBarrierWithGroupSync();
        int before = 0;
        if (lane >= step) before = sums[lane - step];
        GroupMemoryBarrierWithGroupSync();
        sums[lane] += before;
    }
    x[id.x] = sums[lane];
}
