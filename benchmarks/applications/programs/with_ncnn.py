"""A small convolutional network on ncnn's Vulkan backend, against its CPU backend."""

import tempfile
from pathlib import Path

import ncnn
import numpy as np

GRAPH = """7767517
9 10
Input data 0 1 data
Convolution wide 1 1 data a 0=16 1=3 4=1 5=1 6=432 9=1
Split fork 1 2 a b c
ConvolutionDepthWise each 1 1 b d 0=16 1=3 4=1 5=1 6=144 7=16
BinaryOp sum 2 1 c d e 0=0
Convolution mix 1 1 e f 0=32 1=3 4=1 5=1 6=4608 9=1
Pooling mean 1 1 f g 0=1 4=1
InnerProduct dense 1 1 g h 0=10 1=1 2=320
Softmax scores 1 1 h out 0=0 1=1
"""
rng = np.random.default_rng(0)
weights = b"".join(
    bytes(4)
    + (rng.standard_normal(count + biases) * (biases / count) ** 0.5).astype(np.float32).tobytes()
    for count, biases in [(432, 16), (144, 16), (4608, 32), (320, 10)]
)
image = rng.standard_normal((3, 22, 22)).astype(np.float32)


def infer(folder, vulkan):
    with ncnn.Net() as net:
        net.opt.use_vulkan_compute = vulkan
        if vulkan:
            net.set_vulkan_device(0)
        assert net.load_param(f"{folder}/graph") == 0 and net.load_model(f"{folder}/weights") == 0
        with net.create_extractor() as extractor:
            extractor.input("data", ncnn.Mat(image).clone())
            status, out = extractor.extract("out")
            assert status == 0
            return np.array(out)


assert ncnn.get_gpu_count() > 0
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "graph").write_text(GRAPH)
    Path(folder, "weights").write_bytes(weights)
    np.testing.assert_allclose(infer(folder, True), infer(folder, False), atol=5e-3)
ncnn.destroy_gpu_instance()
print("ok")
