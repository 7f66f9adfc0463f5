"""Whole models agree with eager mode in results and gradients, with no op left to it."""

import pytest
import torch
import transformers
from pytorch.comparing import assert_matches_eager, compiled
from torch import nn
from torch_workloads import WORKLOADS

slow = pytest.mark.slow
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def tokens(length=12):
    return torch.randint(3, 50, (2, length))


def hugging_face(name, head, inputs, **settings):
    return lambda: (head.from_config(transformers.AutoConfig.for_model(name, **settings)), inputs())


def text(name, **settings):
    def inputs():
        return {"input_ids": tokens(), "labels": tokens(), "use_cache": False}

    return hugging_face(name, transformers.AutoModelForCausalLM, inputs, vocab_size=50, **settings)


def vision(name, **settings):
    def inputs():
        return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 1, 0])}

    return hugging_face(name, transformers.AutoModelForImageClassification, inputs, image_size=32, **settings)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.SiLU()
        )
        down = nn.AvgPool2d(2), nn.Conv2d(8, 16, 3, 2, 1), nn.InstanceNorm2d(16), nn.LeakyReLU()
        self.inner = nn.Sequential(
            *down, nn.ConvTranspose2d(16, 8, 4, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear")
        )
        self.last = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(16, 4, 1), nn.PixelShuffle(2))

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([x, self.inner(x)], 1))


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(50, 8, mode=mode) for mode in ("sum", "mean", "max"))
        self.cell, self.memory, self.top = nn.GRUCell(3, 8), nn.LSTMCell(8, 8), nn.Linear(8, 1)

    def forward(self, ids):
        features = torch.stack([bag(ids) for bag in self.bags], 1)
        rows, columns = torch.tril_indices(3, 3, -1, device=ids.device)
        hidden = self.cell((features @ features.mT)[:, rows, columns], features[:, 0])
        logits = self.top(self.memory(hidden, (features[:, 1], features[:, 2]))[0])
        return nn.functional.binary_cross_entropy_with_logits(logits, torch.ones_like(logits))


ARCHITECTURES = {
    "unet": lambda: (UNet(), {"x": torch.randn(2, 3, 16, 16)}),
    "recommender": lambda: (Recommender(), {"ids": tokens()}),
    "transformer": lambda: (
        nn.Transformer(32, 2, 1, 1, 64, dropout=0, batch_first=True),
        {
            "src": torch.randn(2, 9, 32),
            "tgt": torch.randn(2, 8, 32),
            "tgt_mask": torch.ones(8, 8).triu(1) > 0,
        },
    ),
    "vit": vision("vit", patch_size=8, **SMALL),
    "convnext": vision("convnext", num_stages=2, hidden_sizes=[16, 32], depths=[1, 1]),
    "swin": vision("swin", embed_dim=16, depths=[2, 1], num_heads=[2, 2], window_size=4, drop_path_rate=0),
    "mobilenet": vision("mobilenet_v2", depth_multiplier=0.25, classifier_dropout_prob=0),
    "mistral": text("mistral", num_key_value_heads=1, sliding_window=4, **SMALL),
    "gemma2": text("gemma2", num_key_value_heads=1, head_dim=16, **SMALL),
    "mamba": text("mamba", hidden_size=16, num_hidden_layers=1, state_size=4),
    "t5": hugging_face(
        "t5",
        transformers.AutoModelForSeq2SeqLM,
        lambda: {"input_ids": tokens(), "labels": tokens(9), "use_cache": False},
        **{"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 2},
        **{"dropout_rate": 0, "decoder_start_token_id": 0},
    ),
    "whisper": hugging_face(
        "whisper",
        transformers.AutoModel,
        lambda: {"input_features": torch.randn(2, 80, 32), "decoder_input_ids": tokens(), "use_cache": False},
        **{"d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 16},
    ),
}


@pytest.mark.parametrize(
    "name", [name if "llama" in name else pytest.param(name, marks=slow) for name in WORKLOADS]
)
def test_a_benchmark_program(name, device):
    function, args, parameters = WORKLOADS[name]("tiny", device)
    with torch.set_grad_enabled(bool(parameters)):
        assert_matches_eager(function, *args, parameters=parameters, tolerance=2e-4)


@slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture(name, device):
    model, inputs = ARCHITECTURES[name]()
    # With so few images, batch statistics would magnify rounding errors.
    model, inputs = (
        model.to(device).train(name != "mobilenet"),
        {key: x.to(device) if torch.is_tensor(x) else x for key, x in inputs.items()},
    )
    trained = [x for x in model.parameters() if x.requires_grad]
    assert_matches_eager(lambda: model(**inputs), parameters=trained, tolerance=2e-4)


@slow
def test_a_mixture_of_experts(device):
    """PyTorch traces its grouped product in bf16 alone. Large routing weights keep rounding from changing a choice."""
    model, inputs = text("mixtral", num_key_value_heads=1, num_local_experts=4, **SMALL)()
    model, ids = model.to(device, torch.bfloat16), inputs["input_ids"].to(device)
    nn.init.normal_(model.model.layers[0].mlp.gate.weight)
    assert_matches_eager(
        lambda: model(ids, use_cache=False).logits, parameters=model.parameters(), tolerance=3e-2
    )


@pytest.mark.parametrize("norm_first", [False, pytest.param(True, marks=slow)])
def test_transformer_layers_in_inference(norm_first, device):
    def function(x, padding, ahead):
        options = {"key_padding_mask": padding, "average_attn_weights": norm_first}
        return layer(x), layer(x, ahead, padding), layer.self_attn(x, x, x, **options)

    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0, activation, batch_first=True, norm_first=norm_first)
    x, places = torch.randn(2, 9, 32, device=device), torch.arange(9, device=device)
    for parameter in layer.to(device).eval().parameters():
        nn.init.normal_(parameter, std=0.3)
    with torch.no_grad():
        assert_matches_eager(function, x, places > places[[8, 5], None], places > places[:, None])


@slow
def test_pretrained_gpt2_generates_the_same_text(device):
    name = "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("A compiler is", return_tensors="pt").to(device)
    settings = {
        "max_new_tokens": 24,
        "do_sample": False,
        "cache_implementation": "static",
        "disable_compile": True,
    }
    expected = model.generate(**prompt, **settings)
    model.forward = compiled(model.forward)
    assert torch.equal(model.generate(**prompt, **settings), expected)
