#version 450
// The twin of shaders/add.mlir.
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer A { vec4 a[]; };
layout(binding = 1) readonly buffer B { vec4 b[]; };
layout(binding = 2) writeonly buffer C { vec4 c[]; };

void main() {
  uint row = gl_GlobalInvocationID.x;
  if (row < c.length()) c[row] = a[row] + b[row];
}
