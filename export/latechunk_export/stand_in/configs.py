"""The config.json of each stand-in shape."""

from typing import Any

Config = dict[str, Any]

_QWEN_9B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "head_dim": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "max_position_embeddings": 262_144,
    "num_hidden_layers": 32,
    "vocab_size": 248_320,
}

# Sizes differ wherever equal ones could hide a swapped dimension.
_QWEN_TINY = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "head_dim": 256,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 4,
    "vocab_size": 4096,
}

_ENCODER_TINY = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 4,
    "vocab_size": 4096,
}

_DECODER_TINY = _ENCODER_TINY | {"head_dim": 64, "num_key_value_heads": 2}


def _create_qwen3_5_config(sizes: Config) -> Config:
    layer_pattern = ["linear_attention"] * 3 + ["full_attention"]
    return {
        "architectures": ["PplxContextualModel"],
        "model_type": "pplx_contextual_qwen3_5",
        "embedding_dim": sizes.pop("embedding_dim", 2048),
        "query_prefix": "[Q] ",
        "document_prefix": "[D] ",
        "boundary_marker": "<|chunk_sep|>",
        "query_length": sizes["max_position_embeddings"],
        "document_length": sizes["max_position_embeddings"],
        "text_config": {
            "model_type": "qwen3_5_text",
            "attention_bias": False,
            "attn_output_gate": True,
            "hidden_act": "silu",
            "is_causal": False,
            "layer_types": [
                layer_pattern[index % 4] for index in range(sizes["num_hidden_layers"])
            ],
            "linear_conv_kernel_dim": 4,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {
                "mrope_interleaved": True,
                "mrope_section": [11, 11, 10],
                "partial_rotary_factor": 0.25,
                "rope_theta": 10_000_000,
                "rope_type": "default",
            },
            "use_cache": False,
            **sizes,
        },
    }


def _create_modernbert_config(sizes: Config) -> Config:
    return {
        "architectures": ["ModernBertModel"],
        "model_type": "modernbert",
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
        "norm_eps": 1e-5,
        **dict.fromkeys(f"{name}_token_id" for name in ("bos", "cls", "eos", "pad", "sep")),
        **sizes,
    }


def _create_qwen3_config(sizes: Config) -> Config:
    return {
        "architectures": ["PPLXQwen3Model"],
        "model_type": "bidirectional_pplx_qwen3",
        "attention_bias": False,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_theta": 1_000_000, "rope_type": "default"},
        "use_bidirectional_attention": True,
        **sizes,
    }


def _create_nemotron_config(sizes: Config) -> Config:
    return {
        "architectures": ["Ministral3Model"],
        "model_type": "ministral3",
        "hidden_act": "silu",
        "is_causal": False,
        "pooling": "avg",
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "factor": 16.0,
            "llama_4_scaling_beta": 0.1,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": sizes["max_position_embeddings"] // 16,
            "rope_theta": 1_000_000.0,
            "rope_type": "yarn",
        },
        **sizes,
    }


def _create_bert_config(sizes: Config) -> Config:
    return {
        "architectures": ["BertModel"],
        "model_type": "bert",
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "pad_token_id": 0,
        "position_embedding_type": "absolute",
        "type_vocab_size": 2,
        **sizes,
    }


def _create_xlm_roberta_config(sizes: Config) -> Config:
    overrides = {
        "architectures": ["XLMRobertaModel"],
        "model_type": "xlm-roberta",
        "pad_token_id": 1,
    }
    return _create_bert_config(overrides | {"layer_norm_eps": 1e-5, "type_vocab_size": 1} | sizes)


def _create_jina_config(sizes: Config) -> Config:
    instructions = {
        "retrieval.query": "Represent the query for retrieving evidence documents: ",
        "retrieval.passage": "Represent the document for retrieval: ",
        **dict.fromkeys(["separation", "classification", "text-matching"], ""),
    }
    return _create_xlm_roberta_config(sizes) | {
        "lora_adaptations": list(instructions),
        "lora_alpha": 1,
        "lora_rank": 4,
        "matryoshka_dimensions": [32, 64],
        "position_embedding_type": "rotary",
        "rotary_emb_base": 20_000.0,
        "task_instructions": instructions,
    }


SHAPES = {
    "tiny": (_create_qwen3_5_config, _QWEN_TINY),
    "9b": (_create_qwen3_5_config, _QWEN_9B),
    "modernbert-tiny": (_create_modernbert_config, _ENCODER_TINY | {"local_attention": 128}),
    "qwen3-tiny": (_create_qwen3_config, _DECODER_TINY),
    "nemotron-tiny": (_create_nemotron_config, _DECODER_TINY),
    "bert-tiny": (_create_bert_config, _ENCODER_TINY | {"max_position_embeddings": 512}),
    "xlm-roberta-tiny": (
        _create_xlm_roberta_config,
        _ENCODER_TINY | {"max_position_embeddings": 514},
    ),
    "jina-tiny": (_create_jina_config, _ENCODER_TINY | {"max_position_embeddings": 8194}),
}


def create_stand_in_config(shape: str, overrides: Config) -> Config:
    """Return the config of `shape`, with the values in `overrides` replaced."""
    create_config, sizes = SHAPES[shape]
    return create_config(sizes | overrides)
