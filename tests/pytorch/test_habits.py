"""Whole training loops and text generation, as users write them."""

import copy

import pytest
import torch
import transformers
from pytorch.comparing import assert_matches_eager, assert_same, compiled
from torch import nn

pytestmark = pytest.mark.slow


def llama(device):
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.3,
    )
    return transformers.LlamaForCausalLM(config).to(device)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.GELU(), nn.AvgPool2d(2)
        )
        self.head = nn.Linear(16, 5)

    def forward(self, images, labels):
        logits = self.head(self.features(images).mean((2, 3)))
        return nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)


@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_generation_from_padded_prompts(cache, device):
    model, prompts = llama(device).eval(), torch.randint(3, 64, (2, 9), device=device)
    settings = {
        "attention_mask": (torch.arange(9, device=device) >= torch.tensor([[0], [3]], device=device)).long(),
        "max_new_tokens": 5,
        "do_sample": False,
        "cache_implementation": cache,
        "disable_compile": True,
        "pad_token_id": 0,
    }
    expected = model.generate(prompts, **settings)
    model.forward = compiled(model.forward)
    assert torch.equal(model.generate(prompts, **settings), expected)


def test_gradient_checkpointing(device):
    model, tokens = llama(device).train(), torch.randint(64, (2, 12), device=device)
    model.gradient_checkpointing_enable()
    assert_matches_eager(
        lambda: model(tokens, labels=tokens, use_cache=False).loss,
        parameters=model.parameters(),
        tolerance=2e-4,
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_mixed_precision_with_changing_batches_and_evaluation(layout, device):
    def train(model, function):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device, 2.0**10)
        for images, labels in batches:
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = function(images, labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        model.eval()
        with torch.inference_mode():
            return [function(*batches[0]), *model.state_dict().values()]

    batches = [
        (torch.randn(size, 3, 8, 8).to(device, memory_format=layout), torch.randint(5, (size,)).to(device))
        for size in (8, 8, 5, 8, 1)
    ]
    ours = Classifier().to(device, memory_format=layout)
    theirs = copy.deepcopy(ours)
    assert_same(train(ours, compiled(ours)), train(theirs, theirs), 5e-3)


def test_gradients_accumulate_and_a_graph_can_be_kept(device):
    def run(model, function):
        first, second = (function(x, labels) for x in images)
        first.backward(retain_graph=True)
        (first + second).backward()
        return [first, second, *(x.grad for x in model.parameters())]

    images, labels = torch.randn(2, 4, 3, 8, 8, device=device), torch.tensor([0, 1, 4, 2], device=device)
    ours = Classifier().to(device)
    theirs = copy.deepcopy(ours)
    assert_same(run(ours, compiled(ours)), run(theirs, theirs), 2e-4)


def test_a_compiled_optimizer_under_a_schedule(device, modules):
    def train(model, wrap):
        optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.1), foreach=False)
        schedule, step = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5), wrap(optimizer.step)
        for _ in range(5):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            step()
            schedule.step()
        return list(model.parameters())

    model, x = nn.Linear(4, 2, device=device), torch.randn(5, 4, device=device)
    assert_same(train(copy.deepcopy(model), compiled), train(model, lambda step: step))
    assert 0 < len(modules) <= 2
