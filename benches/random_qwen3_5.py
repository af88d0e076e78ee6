"""Writes a model with the shapes of Qwen3.5-0.8B and random weights in bf16: python benches/random_qwen3_5.py FOLDER

It has SmolLM2's tokenizer, which llama.cpp's converter knows, and Qwen3.5's 248,320 rows of vocabulary.
"""

import sys

import torch
from transformers import AutoTokenizer, Qwen3_5ForCausalLM, Qwen3_5TextConfig

CONFIG = Qwen3_5TextConfig(
    vocab_size=248_320,
    num_hidden_layers=24,
    hidden_size=1024,
    intermediate_size=3584,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=16,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    max_position_embeddings=262_144,
    rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    tie_word_embeddings=True,
    eos_token_id=0,
)

if __name__ == "__main__":
    torch.manual_seed(0)
    Qwen3_5ForCausalLM(CONFIG).to(torch.bfloat16).save_pretrained(sys.argv[1])
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(sys.argv[1])
