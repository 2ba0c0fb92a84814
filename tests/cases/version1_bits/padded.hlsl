struct Step { float scale; float3 shift; };
[[vk::push_constant]] ConstantBuffer<Step> step;
StructuredBuffer<float3> points;
StructuredBuffer<half> weights;
RWStructuredBuffer<float3> moved;

[numthreads(2, 1, 1)]
void main(uint i : SV_DispatchThreadID) {
    moved[i] = points[i] * step.scale * weights[i] + step.shift;
}
