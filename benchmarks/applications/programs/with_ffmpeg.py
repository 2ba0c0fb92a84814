"""FFmpeg's transpose filter and FFV1 encoder, on Vulkan. The argument is the ffmpeg program."""

import subprocess
import sys

import numpy as np

FFMPEG = [sys.argv[1] if sys.argv[1:] else "ffmpeg", "-v", "error"]
frames = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 4), np.uint8)


def on_vulkan(filters, *output):
    words = ["-init_hw_device", "vulkan=vk:0", "-filter_hw_device", "vk", "-f", "rawvideo"]
    words += ["-pix_fmt", "bgra", "-s", "64x64", "-i", "-"]
    words += ["-vf", filters, *output, "-"]
    return subprocess.run(
        FFMPEG + words, input=frames.tobytes(), stdout=subprocess.PIPE, check=True
    ).stdout


turned = on_vulkan("hwupload,transpose_vulkan,hwdownload,format=bgra", "-f", "rawvideo")
assert turned == frames.transpose(0, 2, 1, 3).tobytes()

encoded = on_vulkan("hwupload", "-c:v", "ffv1_vulkan", "-f", "nut")
words = ["-i", "-", "-f", "rawvideo", "-pix_fmt", "bgra", "-"]
assert (
    subprocess.run(FFMPEG + words, input=encoded, stdout=subprocess.PIPE, check=True).stdout
    == frames.tobytes()
)
print("ok")
