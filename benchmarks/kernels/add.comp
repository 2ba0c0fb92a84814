#version 450
// c = a + FACTOR * b. A workgroup covers 256 floats, and a row of the grid 32,768 workgroups.
layout(local_size_x = 64) in;

layout(binding = 0) readonly buffer A { vec4 a[]; };
layout(binding = 1) readonly buffer B { vec4 b[]; };
layout(binding = 2) writeonly buffer C { vec4 c[]; };

void main() {
  uint i = gl_GlobalInvocationID.y * (32768 * 64) + gl_GlobalInvocationID.x;
  c[i] = a[i] + FACTOR * b[i];
}
