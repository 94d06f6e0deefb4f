"""Arcee's AFM: LLaMA with ReLU squared, and no gate."""

from ...nn import Decoder, FeedForward, FolderRules, setting


class Arcee(Decoder):
    name = "arcee"
    hf = FolderRules(
        model_types=("arcee",),
        class_name="ArceeForCausalLM",
        defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        fixed={"hidden_act": ("relu2",)},
    )
    rope_scalings = ("linear", "llama3", "yarn")
    sliding_window: int | None = setting(gguf=False, hf=None)

    def feed_forward(self, index: int) -> FeedForward:
        return FeedForward.relu_squared(self.embedding_length, self.feed_forward_length)
