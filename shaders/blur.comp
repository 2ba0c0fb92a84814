#version 450
// A box filter. -D RADIUS=N sets its size, and --sampler what lies beyond the edges.
#ifndef RADIUS
#define RADIUS 1
#endif

layout(local_size_x = 8, local_size_y = 8) in;
layout(binding = 0) uniform sampler2D photo;
layout(binding = 1) writeonly uniform image2D blurred;

void main() {
    ivec2 at = ivec2(gl_GlobalInvocationID.xy), size = imageSize(blurred);
    if (any(greaterThanEqual(at, size))) return;
    vec4 sum = vec4(0);
    for (int y = -RADIUS; y <= RADIUS; y++)
        for (int x = -RADIUS; x <= RADIUS; x++)
            sum += textureLod(photo, (at + ivec2(x, y) + 0.5) / size, 0);
    imageStore(blurred, at, sum / ((2 * RADIUS + 1) * (2 * RADIUS + 1)));
}
