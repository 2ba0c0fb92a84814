"""Write a GGUF file with the shapes of a Llama-style model, and random weights of f32.

usage: write_model.py FILE.gguf
As a program, it takes the shapes of SmolLM2-135M.
"""

import sys
from types import SimpleNamespace

import gguf
import numpy as np

SMOLLM2 = SimpleNamespace(
    num_hidden_layers=30,
    hidden_size=576,
    intermediate_size=1536,
    num_attention_heads=9,
    num_key_value_heads=3,
    vocab_size=49152,
    max_position_embeddings=8192,
    rms_norm_eps=1e-5,
)


def write_model(config, path):
    """`config` has the fields of a configuration from `transformers`."""
    width, hidden = config.hidden_size, config.intermediate_size
    keys = width // config.num_attention_heads * config.num_key_value_heads
    layer = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (width,)),
        **dict.fromkeys(["attn_q", "attn_output"], (width, width)),
        **dict.fromkeys(["attn_k", "attn_v"], (keys, width)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (hidden, width)),
        "ffn_down": (width, hidden),
    }
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_block_count(layers := config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    shapes = {"token_embd": (config.vocab_size, width), "output_norm": (width,)}
    shapes |= {f"blk.{n}.{part}": shape for n in range(layers) for part, shape in layer.items()}
    random = np.random.default_rng(0)
    for part, shape in shapes.items():
        writer.add_tensor(f"{part}.weight", random.standard_normal(shape, np.float32) / 50)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


if __name__ == "__main__":
    write_model(SMOLLM2, sys.argv[1])
