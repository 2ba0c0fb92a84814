#version 450
// The twin of shaders/matmul.mlir. A row of 512 floats is 128 vec4.
layout(local_size_x = 8, local_size_y = 8) in;
layout(binding = 0) readonly buffer A { vec4 a[512][128]; };
layout(binding = 1) readonly buffer B { vec4 b[512][128]; };
layout(binding = 2) writeonly buffer C { vec4 c[512][128]; };
shared vec4 a_tile[32][8], b_tile[32][8];

void main() {
  uint x = gl_LocalInvocationID.x, y = gl_LocalInvocationID.y * 4;
  uint column = gl_GlobalInvocationID.x, row = gl_GlobalInvocationID.y * 4;
  vec4 sum[4] = {vec4(0), vec4(0), vec4(0), vec4(0)};
  for (uint start = 0; start < 512; start += 32) {
    for (uint i = 0; i < 4; i++) {
      a_tile[y + i][x] = a[row + i][start / 4 + x];
      b_tile[y + i][x] = b[start + y + i][column];
    }
    barrier();
    for (uint k = 0; k < 8; k++) {
      mat4 right = mat4(b_tile[4 * k][x], b_tile[4 * k + 1][x], b_tile[4 * k + 2][x],
                        b_tile[4 * k + 3][x]);
      for (uint i = 0; i < 4; i++) sum[i] += right * a_tile[y + i][k];
    }
    barrier();
  }
  for (uint i = 0; i < 4; i++) c[row + i][column] = sum[i];
}
