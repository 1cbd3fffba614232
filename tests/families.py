# ruff: noqa: C408, E501
"""Tiny random models, saved as the published checkpoints of their families are: class, switches and files."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny

IDS = dict(
    vocab_size=tiny.VOCABULARY,
    eos_token_id=tiny.EOS,
    pad_token_id=257,
    bos_token_id=258,
    initializer_range=0.1,
)
T = IDS | dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
T |= dict(num_key_value_heads=2, max_position_embeddings=4096)
H = T | dict(head_dim=16)
S, F, L = "sliding_attention", "full_attention", "linear_attention"
YARN = dict(rope_type="yarn", factor=8.0, original_max_position_embeddings=512, beta_fast=32.0, beta_slow=1.0)

Q_IDS = dict(image_token_id=300, video_token_id=301, vision_start_token_id=302, vision_end_token_id=303)
Q_VISION = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32, patch_size=4)
Q3_VISION = Q_VISION | dict(num_position_embeddings=16, deepstack_visual_indexes=[])
Q35 = H | dict(layer_types=[L, F], linear_conv_kernel_dim=4, linear_key_head_dim=8, linear_value_head_dim=8)
Q35 |= dict(linear_num_key_heads=2, linear_num_value_heads=4, mtp_num_hidden_layers=1, head_dim=32)
Q35["rope_parameters"] = dict(
    rope_type="default",
    rope_theta=1e7,
    partial_rotary_factor=0.25,
    mrope_interleaved=True,
    mrope_section=[2, 1, 1],
)
Q_MOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
G3 = H | dict(sliding_window=8, sliding_window_pattern=2, query_pre_attn_scalar=16, rope_local_base_freq=1e4)
G4 = H | dict(layer_types=[S, F], sliding_window=8, global_head_dim=32, final_logit_softcapping=30.0)
G4 |= dict(
    hidden_size_per_layer_input=0, vocab_size_per_layer_input=tiny.VOCABULARY, tie_word_embeddings=True
)
G4_BIG = G4 | dict(attention_k_eq_v=True, num_global_key_value_heads=1, use_bidirectional_attention="vision")
G4_VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, head_dim=8)
G4_VISION |= dict(num_key_value_heads=2, patch_size=4, position_embedding_size=16, standardize=True)
G4_TOP = dict(image_token_id=300, video_token_id=301, audio_token_id=302, boi_token_id=303, eoi_token_id=304)
G4_TOP |= dict(boa_token_id=305, eoa_token_index=306, vision_config=G4_VISION, audio_config=None)
G4_AUDIO = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, output_proj_dims=16)
MLA = T | dict(num_key_value_heads=4, kv_lora_rank=16, qk_nope_head_dim=16, qk_rope_head_dim=8, v_head_dim=16)
DS_MOE = dict(first_k_dense_replace=1, n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=2)
DS_MOE |= dict(moe_intermediate_size=16, n_group=1, topk_group=1)
DS_ROPE = dict(type="yarn", factor=8, original_max_position_embeddings=512, beta_fast=32, beta_slow=1)
DS_ROPE |= dict(mscale=1.0, mscale_all_dim=1.0)
NEMO = H | dict(
    mamba_num_heads=4, mamba_head_dim=16, ssm_state_size=8, n_groups=2, chunk_size=16, num_hidden_layers=3
)
OSS = H | dict(
    layer_types=[S, F], sliding_window=8, num_local_experts=4, num_experts_per_tok=2, attention_bias=True
)
OSS |= dict(rope_scaling=YARN | dict(truncate=False), rope_theta=150000, swiglu_limit=7.0)
PHI = T | dict(hidden_size=64, partial_rotary_factor=0.75, tie_word_embeddings=True, sliding_window=262144)
PHI |= dict(
    rope_scaling=dict(type="longrope", short_factor=[1.0] * 6, long_factor=[1.0, 1.6, 3.0, 8.0, 20.0, 40.0])
)
PIXTRAL = dict(model_type="pixtral", hidden_size=16, intermediate_size=16, num_hidden_layers=1, head_dim=8)
PIXTRAL |= dict(num_attention_heads=2, image_size=16, patch_size=4)
MINISTRAL = H | dict(model_type="ministral3", tie_word_embeddings=True)
MINISTRAL["rope_parameters"] = YARN | dict(
    rope_theta=1e6, llama_4_scaling_beta=0.1, mscale=1.0, mscale_all_dim=1.0
)
SIGLIP = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=16)
SIGLIP |= dict(patch_size=4, vision_use_head=False, model_type="siglip_vision_model")

# name: (class of the published checkpoint, config.json)
FAMILIES = {
    "qwen3": ("Qwen3ForCausalLM", H | dict(tie_word_embeddings=True)),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", Q_IDS | dict(text_config=Q35, vision_config=Q3_VISION)),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        Q_IDS | dict(text_config=Q35 | Q_MOE | dict(shared_expert_intermediate_size=16), vision_config=Q3_VISION),
    ),
    "qwen3_moe": ("Qwen3MoeForCausalLM", H | Q_MOE | dict(norm_topk_prob=True)),
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        Q_IDS | dict(vision_config=Q3_VISION, text_config=H | dict(rope_scaling=dict(rope_type="default", mrope_section=[4, 2, 2]))),
    ),
    "gemma3_1b": ("Gemma3ForCausalLM", G3),
    "gemma3_4b": (
        "Gemma3ForConditionalGeneration",
        dict(text_config=G3 | dict(rope_scaling=dict(rope_type="linear", factor=8.0)), vision_config=SIGLIP)
        | dict(mm_tokens_per_image=4, image_token_index=300, boi_token_index=301, eoi_token_index=302),
    ),
    "gemma4_31b": ("Gemma4ForConditionalGeneration", G4_TOP | dict(text_config=G4_BIG)),
    "gemma4_e2b": (
        "Gemma4ForConditionalGeneration",
        G4_TOP | dict(audio_config=G4_AUDIO, text_config=G4 | dict(
            num_hidden_layers=4, layer_types=[S, F, S, F], num_kv_shared_layers=2, hidden_size_per_layer_input=8, use_double_wide_mlp=True)),
    ),
    "gemma4_moe": (
        "Gemma4ForConditionalGeneration",
        G4_TOP | dict(text_config=G4_BIG | dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=16)),
    ),
    "qwen3_vl_moe": (
        "Qwen3VLMoeForConditionalGeneration",
        Q_IDS | dict(vision_config=Q3_VISION, text_config=H | Q_MOE | dict(moe_intermediate_size=24, norm_topk_prob=True, rope_scaling=dict(rope_type="default", mrope_section=[4, 2, 2]))),
    ),
    "gpt_oss": ("GptOssForCausalLM", OSS),
    "phi4_mini": ("Phi3ForCausalLM", PHI | dict(original_max_position_embeddings=1024)),
    "olmo3": ("Olmo3ForCausalLM", T | dict(layer_types=[S, F], sliding_window=8, rope_theta=5e5, rope_scaling=YARN | dict(attention_factor=1.2))),
    "smollm3": ("SmolLM3ForCausalLM", T | dict(no_rope_layers=[1, 0], layer_types=[F, F], tie_word_embeddings=True, use_cache=False)),
    "granite3": ("GraniteForCausalLM", T | dict(logits_scaling=8.0, attention_multiplier=0.1, embedding_multiplier=12.0, residual_multiplier=0.22, tie_word_embeddings=True)),
    "granite4_h": (
        "GraniteMoeHybridForCausalLM",
        T | dict(layer_types=["mamba", "attention"], position_embedding_type="nope", num_local_experts=4, num_experts_per_tok=2,
                 shared_intermediate_size=32, mamba_n_heads=4, mamba_d_head=16, mamba_d_state=8, mamba_chunk_size=16,
                 logits_scaling=6.0, attention_multiplier=0.1, tie_word_embeddings=True),
    ),
    "granite4_micro": (
        "GraniteMoeHybridForCausalLM",
        T | dict(layer_types=["attention"] * 2, position_embedding_type="rope", num_local_experts=0, num_experts_per_tok=0,
                 shared_intermediate_size=32, mamba_n_heads=4, mamba_d_head=16, logits_scaling=10.0, tie_word_embeddings=True),
    ),
    "ministral3": ("Mistral3ForConditionalGeneration", dict(text_config=MINISTRAL, vision_config=PIXTRAL, image_token_index=300)),
    "deepseek_v2_lite": ("DeepseekV2ForCausalLM", MLA | DS_MOE | dict(q_lora_rank=None, rope_scaling=DS_ROPE, topk_method="greedy")),
    "deepseek_v3": ("DeepseekV3ForCausalLM", MLA | DS_MOE | dict(q_lora_rank=16, rope_scaling=DS_ROPE, n_group=2, routed_scaling_factor=2.5)),
    "glm4_5": ("Glm4MoeForCausalLM", H | DS_MOE | dict(partial_rotary_factor=0.5, attention_bias=True, use_qk_norm=True)),
    "falcon_h1": ("FalconH1ForCausalLM", H | dict(mamba_d_ssm=64, mamba_n_heads=4, mamba_d_head=16, mamba_d_state=8, mamba_chunk_size=16, ssm_multipliers=[0.5, 1.0, 2.0, 1.0, 0.5])),
    "lfm2": ("Lfm2ForCausalLM", T | dict(layer_types=["conv", F], block_multiple_of=16, tie_word_embeddings=True)),
    "nemotron_h": ("NemotronHForCausalLM", NEMO | dict(hybrid_override_pattern="M*-", time_step_limit=[0.0, float("inf")])),
}  # fmt: skip


def published_class(name):
    return getattr(transformers, FAMILIES[name][0])


def save(folder, name, wide=False, **changes):
    """`wide` gives sizes that vLLM's kernels take. `changes` are to the language model's settings."""
    cls, settings = published_class(name), copy.deepcopy(FAMILIES[name][1])
    settings |= dict(
        model_type=cls.config_class.model_type, architectures=[cls.__name__], torch_dtype="bfloat16"
    )
    text = settings.get("text_config", settings)
    if wide:
        text |= dict(hidden_size=64, head_dim=32)
        narrow = ("moe_intermediate_size", "shared_expert_intermediate_size", "mamba_d_head")
        text |= {key: 32 for key in narrow if key in text}
        if name.startswith("qwen3_vl"):
            text["rope_scaling"]["mrope_section"] = [8, 4, 4]
        if name == "qwen3_vl_moe":  # square experts would not show which way round they are stored
            text["moe_intermediate_size"] = 96
        if name == "lfm2":  # published keys, which only vLLM reads
            text |= dict(num_attention_heads=2, conv_dim=64, block_dim=64, block_auto_adjust_ff_dim=False)
        if name == "granite4_h":
            text |= dict(mamba_d_state=16, num_attention_heads=2)
        if name.startswith("qwen3_5"):
            text |= dict(linear_key_head_dim=128, linear_value_head_dim=128)
        if "out_hidden_size" in settings.get("vision_config", {}):
            settings["vision_config"]["out_hidden_size"] = 64
    text |= changes
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    torch.manual_seed(0)
    model = cls(transformers.AutoConfig.from_pretrained(folder)).to(torch.bfloat16)
    for key, buffer in model.state_dict().items():
        if key.endswith(("layer_scalar", "e_score_correction_bias")):  # saved buffers, which start out even
            buffer += torch.rand_like(buffer) / 4
    # Qwen3.5 has its experts fused on disk too.
    model.save_pretrained(folder, save_original_format=name != "qwen3_5_moe")
    tensors = load_file(folder / "model.safetensors")
    if name.startswith("qwen3_5"):  # with a head for multi-token prediction
        tensors["mtp.fc.weight"] = torch.randn(32, 64, dtype=torch.bfloat16)
    if name == "qwen3_vl_moe":  # with its experts transposed
        tensors |= {key: t.mT.contiguous() for key, t in tensors.items() if ".experts." in key}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings))  # with the published, older keys
    if "vision_config" in settings:
        (folder / "preprocessor_config.json").write_text("{}")
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def plain(name, folder):
    """As a user of transformers would load it. No weight may be missing."""
    model, info = published_class(name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not info["missing_keys"]
    return model
