#version 450
layout(binding = 0) buffer A { float floats[]; };
layout(binding = 1) buffer B { int words[]; };
layout(binding = 2) buffer C { int count; float scale; };
layout(binding = 3) buffer D { vec4 points[]; };

void main() {
    floats[floats.length() - 1] += 1;
    words[0] += 65537;
    count += 1;
    scale *= 2;
    points[1].x = -1;
}
