struct Filter { float taps[2]; };
[[vk::push_constant]] ConstantBuffer<Filter> filter;
RWStructuredBuffer<float> x;

[shader("compute")] [numthreads(1, 1, 1)]
void main() { x[0] = x[0] * filter.taps[0] + x[1] * filter.taps[1]; }
