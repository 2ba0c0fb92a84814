"""Write a GGUF file with the shapes of SmolLM2-135M, and random weights of f32.

usage: write_model.py FILE.gguf
"""

import sys

import gguf
import numpy as np

LAYERS, WIDTH, HIDDEN, HEADS, KEY_HEADS, VOCABULARY = 30, 576, 1536, 9, 3, 49152
KEYS = WIDTH // HEADS * KEY_HEADS
LAYER = {
    **dict.fromkeys(["attn_norm", "ffn_norm"], (WIDTH,)),
    **dict.fromkeys(["attn_q", "attn_output"], (WIDTH, WIDTH)),
    **dict.fromkeys(["attn_k", "attn_v"], (KEYS, WIDTH)),
    **dict.fromkeys(["ffn_gate", "ffn_up"], (HIDDEN, WIDTH)),
    "ffn_down": (WIDTH, HIDDEN),
}

writer = gguf.GGUFWriter(sys.argv[1], "llama")
writer.add_context_length(8192)
writer.add_embedding_length(WIDTH)
writer.add_feed_forward_length(HIDDEN)
writer.add_block_count(LAYERS)
writer.add_head_count(HEADS)
writer.add_head_count_kv(KEY_HEADS)
writer.add_layer_norm_rms_eps(1e-5)
writer.add_vocab_size(VOCABULARY)
writer.add_tokenizer_model("none")
shapes = {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)}
shapes |= {f"blk.{n}.{part}": shape for n in range(LAYERS) for part, shape in LAYER.items()}
random = np.random.default_rng(0)
for part, shape in shapes.items():
    writer.add_tensor(f"{part}.weight", random.standard_normal(shape, np.float32) / 50)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
