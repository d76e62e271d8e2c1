"""The tokenizers that go by a name, and not by a path."""

import dataclasses

T5, MLPERF = "t5", "mlperf"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B-Base"
LLAMA3 = "meta-llama/Llama-3.1-8B"
QWEN3 = "Qwen/Qwen3-8B-Base"
GPT_OSS = "openai/gpt-oss-20b"
GEMMA3 = "google/gemma-3-1b-pt"
DEEPSEEK_V3 = "deepseek-ai/DeepSeek-V3-Base"
MIXTRAL = "mistralai/Mixtral-8x7B-v0.1"


@dataclasses.dataclass(frozen=True)
class Published:
    """The tokenizer of a model on the Hugging Face hub, which its whole family shares."""

    file: str
    pieces: int
    needs_login: bool = True

    def is_about(self, size: int) -> bool:
        """A family's releases differ by a few added tokens, and vocabularies are padded."""
        return abs(size - self.pieces) <= self.pieces / 100


PUBLISHED = {
    LLAMA3: Published("tokenizer.json", 128_256),
    QWEN3: Published("tokenizer.json", 151_669, needs_login=False),
    GPT_OSS: Published("tokenizer.json", 200_019, needs_login=False),
    SMOLLM3: Published("tokenizer.json", 128_256, needs_login=False),
    DEEPSEEK_V3: Published("tokenizer.json", 128_815, needs_login=False),
    # Gemma's tokenizer.json has a token for images, for which this model has no embedding.
    GEMMA3: Published("tokenizer.model", 262_144),
    MIXTRAL: Published("tokenizer.json", 32_000),
}
