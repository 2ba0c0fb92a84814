"""Generate text from a model file, with the KV cache on the device.

    python examples/export_decoder.py openai-community/gpt2 gpt2.mlir
    vkrun compile gpt2.mlir -o gpt2.vkrun
    python examples/generate.py gpt2.vkrun openai-community/gpt2 "The best way to learn is"

It needs vkrun and `tokenizers`. With --compare it also needs PyTorch and transformers.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import vkrun


def generate(path: str, prompt: list[int], count: int) -> Iterator[int]:
    """Yield the likeliest next token, so many times."""
    device = vkrun.Device()
    prefill, decode = (vkrun.load(path, entry=x, device=device) for x in ("prefill", "decode"))
    token_type, _, *cache_types = prefill.signature.inputs
    [chunk] = token_type.shape
    if not 0 < len(prompt) <= cache_types[0].shape[2] - count:
        sys.exit("the prompt is empty, or it and the new tokens do not fit in the cache")
    caches = [device.empty(each.shape, each.dtype) for each in cache_types]
    logits = np.empty(decode.signature.results[0].shape, np.float32)
    tokens, done = [*prompt], 0
    while len(tokens) < len(prompt) + count:
        function, length = (prefill, chunk) if len(tokens) - done >= chunk else (decode, 1)
        positions = [*range(done, done + length)]
        # Each cache is an input and a result, so the call writes only its new rows.
        function(tokens[done : done + length], positions, *caches, logits, *caches)
        done += length
        if done == len(tokens):
            tokens.append(int(logits.argmax()))
            yield tokens[-1]


def generate_with_pytorch(name: str, prompt: list[int], count: int) -> list[int]:
    """Return the same from the model as it comes, with no cache."""
    import torch
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = [*prompt]
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", help="a .vkrun file")
    parser.add_argument("model", help="its name on Hugging Face, or its folder, for the tokenizer")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument("--compare", action="store_true", help="fail unless PyTorch gives the same")
    given = parser.parse_args()
    if os.path.isdir(given.model):
        tokenizer = Tokenizer.from_file(os.path.join(given.model, "tokenizer.json"))
    else:
        tokenizer = Tokenizer.from_pretrained(given.model)
    prompt = tokenizer.encode(given.prompt).ids
    tokens = [*generate(given.file, prompt, given.tokens)]
    print(given.prompt + tokenizer.decode(tokens))
    if given.compare:
        expected = generate_with_pytorch(given.model, prompt, given.tokens)
        if tokens != expected:
            sys.exit(f"PyTorch goes on with: {tokenizer.decode(expected)}")
        print("PyTorch gives the same tokens.")


if __name__ == "__main__":
    main()
