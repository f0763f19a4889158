"""Write a SmolLM2 model from Hugging Face as an 8-bit GGUF file: to_gguf.py REPO OUT."""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (registers bfloat16, the dtype of the weights, with numpy)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open


def fetch_json(repo: str, name: str) -> dict:
    return json.loads(Path(hf_hub_download(repo, name)).read_text(encoding="utf-8"))


def add_shape(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def add_tokenizer(writer: gguf.GGUFWriter, config: dict, tokenizer: dict) -> None:
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    control = {token["content"] for token in tokenizer["added_tokens"]}
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def interleave_rotary_halves(weight: np.ndarray, heads: int) -> np.ndarray:
    """Hugging Face stores each head's rotary halves separately; llama.cpp expects them paired."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def add_weights(writer: gguf.GGUFWriter, config: dict, path: str) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    q8 = gguf.GGMLQuantizationType.Q8_0
    with safe_open(path, framework="numpy") as weights:
        for name in weights.keys():  # noqa: SIM118  (not a dict)
            weight = weights.get_tensor(name).astype(np.float32)
            if name.endswith("q_proj.weight"):
                weight = interleave_rotary_halves(weight, config["num_attention_heads"])
            elif name.endswith("k_proj.weight"):
                weight = interleave_rotary_halves(weight, config["num_key_value_heads"])
            target = names.get_name(name, try_suffixes=(".weight",))
            if weight.ndim == 1:
                writer.add_tensor(target, weight)
            else:
                writer.add_tensor(target, gguf.quants.quantize(weight, q8), raw_dtype=q8)


def main(repo: str, path: str) -> None:
    config = fetch_json(repo, "config.json")
    writer = gguf.GGUFWriter(path, "llama")
    add_shape(writer, config)
    add_tokenizer(writer, config, fetch_json(repo, "tokenizer.json"))
    add_weights(writer, config, hf_hub_download(repo, "model.safetensors"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
