#version 450
// a += b, so that each launch depends on the one before.
layout(local_size_x = 64) in;

layout(binding = 0) buffer A { vec4 a[]; };
layout(binding = 1) readonly buffer B { vec4 b[]; };

void main() {
  uint i = gl_GlobalInvocationID.x;
  a[i] += b[i];
}
