"""The shapes of the models that the GPU recipes name."""

from transformers import LlamaConfig, Qwen3Config


def qwen3(hidden, inner, layers, heads, tied):
    return Qwen3Config(
        vocab_size=151936,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=tied,
    )


MODELS = {
    "Qwen/Qwen3-0.6B": qwen3(1024, 3072, 28, 16, tied=True),
    "Qwen/Qwen3-8B": qwen3(4096, 12288, 36, 32, tied=False),
    "Qwen/Qwen3-32B": qwen3(5120, 25600, 64, 64, tied=False),
    "meta-llama/Llama-3.1-8B-Instruct": LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072
    ),
}
