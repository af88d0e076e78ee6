"""Writes a SmolLM2 checkpoint as GGUF for the llama.cpp peer: FOLDER OUT F16|BF16|Q8_0|Q4_0|Q4_K_M."""

import ctypes
import json
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file

# isort: split
# PyTorch is imported first, so that it finds the C++ runtime that it was built with.
import gguf
import llama_cpp


def convert(folder: Path, out: Path, kind: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    tokenizer = json.loads((folder / "tokenizer.json").read_text())["model"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp pairs neighbours, and Hugging Face pairs halves.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        new_name = str(names.get_name(name, try_suffixes=[".weight"]))
        writer.add_tensor(new_name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(folder: Path, out: Path, kind: str) -> None:
    """Through llama.cpp's own quantizer, which holds the head in more bits than the rest, as published files do."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        whole = Path(scratch) / "whole.gguf"
        convert(folder, whole, "F16")
        if llama_cpp.llama_model_quantize(bytes(whole), bytes(out), ctypes.pointer(settings)) != 0:
            raise RuntimeError("llama_model_quantize failed")


if __name__ == "__main__":
    write = quantize if sys.argv[3].startswith("Q") else convert
    write(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
