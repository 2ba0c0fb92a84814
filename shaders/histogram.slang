// Counts values from 0 to 1 in equal bins, first in workgroup memory.
static const uint BINS = 8;

StructuredBuffer<float> values;
RWStructuredBuffer<uint> counts;
groupshared uint own[BINS];

[shader("compute")]
[numthreads(64, 1, 1)]
void histogram(uint3 id: SV_DispatchThreadID, uint lane: SV_GroupIndex) {
    uint length, stride;
    values.GetDimensions(length, stride);
    if (lane < BINS) own[lane] = 0;
    GroupMemoryBarrierWithGroupSync();
    if (id.x < length) InterlockedAdd(own[min(uint(saturate(values[id.x]) * BINS), BINS - 1)], 1);
    GroupMemoryBarrierWithGroupSync();
    if (lane < BINS) InterlockedAdd(counts[lane], own[lane]);
}
