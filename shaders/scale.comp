#version 450
// x *= factor, in place. The workgroup size is a specialization constant, for `vkrun bench` to sweep.
layout(constant_id = 0) const uint GROUP = 64;
layout(local_size_x_id = 0, local_size_x = 64) in;

layout(binding = 0) buffer X { float x[]; };
layout(push_constant) uniform Constants { float factor; };

void main() {
  uint i = gl_GlobalInvocationID.x;
  if (i < x.length()) x[i] *= factor;
}
