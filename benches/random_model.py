"""A LLaMA with random weights in bf16 and a tokenizer of one token a word, made with no network.

PyTorch is imported only in a process of its own, since a child's peak memory starts at its parent's.
"""

import subprocess
import sys
from dataclasses import astuple, dataclass
from pathlib import Path

from peers.compare import WORDS


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    feed_forward_width: int
    heads: int
    key_heads: int
    vocab_size: int
    # The last norm's gain. A large one makes the gradients overflow f16.
    last_gain: int = 1


SHAPES = {
    "toy": Shape(layers=2, width=64, feed_forward_width=192, heads=4, key_heads=2, vocab_size=512),
    "smollm2-135m": Shape(layers=30, width=576, feed_forward_width=1536, heads=9, key_heads=3, vocab_size=49_152),
    "llama-3.2-1b": Shape(layers=16, width=2048, feed_forward_width=8192, heads=32, key_heads=8, vocab_size=128_256),
}


def write_model(shape: Shape, folder: Path) -> None:
    subprocess.run([sys.executable, __file__, folder, *map(str, astuple(shape))], check=True)


def main(folder: Path, shape: Shape) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    config = LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        intermediate_size=shape.feed_forward_width,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        vocab_size=shape.vocab_size,
        max_position_embeddings=32_768,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    model = LlamaForCausalLM(config)
    torch.nn.init.constant_(model.model.norm.weight, shape.last_gain)
    model.to(torch.bfloat16).save_pretrained(folder)

    tokens = ["<end>", *WORDS]
    tokens += [f"word{number}" for number in range(len(tokens), shape.vocab_size)]
    tokenizer = Tokenizer(models.WordLevel({token: number for number, token in enumerate(tokens)}, unk_token="<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Shape(*map(int, sys.argv[2:])))
