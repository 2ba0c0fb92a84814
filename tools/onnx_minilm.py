"""Compare MiniLM's ONNX file, with its dynamic shapes, with ONNX Runtime. It downloads the file."""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import vkrun

SHAPES = (1, 1), (1, 7), (3, 20), (2, 128)
TOLERANCE = 1e-4


def main() -> None:
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model, peer, random = (
        vkrun.load(path),
        onnxruntime.InferenceSession(path),
        np.random.default_rng(0),
    )
    print(model.signature)
    for batch, length in SHAPES:
        used = random.integers(1, length + 1, (batch, 1))
        inputs = {
            "input_ids": random.integers(0, 30_000, (batch, length)),
            "attention_mask": (np.arange(length) < used).astype(np.int64),
            "token_type_ids": random.integers(0, 2, (batch, length)),
        }
        error = np.abs(model(*inputs.values()) - peer.run(None, inputs)[0]).max()
        print(f"{batch} x {length} tokens: the largest difference is {error:.1e}")
        if not error < TOLERANCE:
            raise SystemExit(f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    main()
