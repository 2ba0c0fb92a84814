#version 450
// y[i] = x[order[i]], with no bindings: every array is a device address in the push constants.
#extension GL_EXT_buffer_reference : require

layout(local_size_x = 64) in;
layout(buffer_reference, buffer_reference_align = 4) buffer Floats { float at[]; };
layout(buffer_reference, buffer_reference_align = 4) readonly buffer Indices { uint at[]; };
layout(push_constant) uniform Push { Floats x; Indices order; Floats y; uint count; };

void main() {
    uint i = gl_GlobalInvocationID.x;
    if (i < count) y.at[i] = x.at[order.at[i]];
}
