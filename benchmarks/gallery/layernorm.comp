#version 450
#extension GL_KHR_shader_subgroup_arithmetic : require
// The twin of shaders/layernorm.mlir. A row of 384 floats is 96 vec4.
layout(local_size_x = 32) in;
layout(binding = 0) readonly buffer X { vec4 x[128][96]; };
layout(binding = 1) readonly buffer Gamma { vec4 gamma[96]; };
layout(binding = 2) readonly buffer Beta { vec4 beta[96]; };
layout(binding = 3) writeonly buffer Out { vec4 result[128][96]; };
shared float partials[32];

float row_mean(vec4 own) {
  float partial = subgroupAdd(own.x + own.y + own.z + own.w);
  if (subgroupElect()) partials[gl_SubgroupID] = partial;
  barrier();
  float total = partials[0];
  for (uint i = 1; i < gl_NumSubgroups; i++) total += partials[i];
  barrier();
  return total / 384;
}

void main() {
  uint row = gl_WorkGroupID.x, column = gl_LocalInvocationID.x * 3;
  vec4 v[3] = {x[row][column], x[row][column + 1], x[row][column + 2]};
  float mean = row_mean(v[0] + v[1] + v[2]);
  for (uint i = 0; i < 3; i++) v[i] -= mean;
  float scale = inversesqrt(row_mean(v[0] * v[0] + v[1] * v[1] + v[2] * v[2]) + 1e-5);
  for (uint i = 0; i < 3; i++) {
    result[row][column + i] = fma(v[i] * scale, gamma[column + i], beta[column + i]);
  }
}
