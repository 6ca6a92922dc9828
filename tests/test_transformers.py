"""Models of Transformers, against their `eager` attention. The pretrained ones are downloaded."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from harness import kernel_family, needs_gpu
from transformers import masking_utils

import fused_mha
from fused_mha.integrations.transformers import attend

fused_mha.integrations.transformers.register()

SMALL = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,  # So that attention is far from uniform.
}
DECODER = {**SMALL, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
CONFIGS = {
    "llama": DECODER,
    "mistral": {**DECODER, "sliding_window": 20},
    "gemma2": {**DECODER, "sliding_window": 20, "attn_logit_softcapping": 1.0},
    "gpt_oss": {**DECODER, "sliding_window": 20, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {**DECODER, "attention_chunk_size": 16, "intermediate_size_mlp": 32},
    "bert": SMALL,
    "modernbert": {**SMALL, "local_attention": 24, "pad_token_id": 0},
    "t5": {"vocab_size": 99, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2},
    "bloom": SMALL,
    "mpt": SMALL,
    "codegen": {**SMALL, "rotary_dim": 8},
    "xglm": {**SMALL, "ffn_dim": 96},
}
BYPASSING = ("bloom", "mpt", "codegen", "xglm")
HEADS = {
    "bert": transformers.AutoModelForMaskedLM,
    "modernbert": transformers.AutoModelForMaskedLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
}
LENGTH = 150


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def pair_of_models(name, device):
    """Ours, and the same with `eager`."""
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    head = HEADS.get(name, transformers.AutoModelForCausalLM)
    ours, eager = (
        head.from_config(copy.deepcopy(config), attn_implementation=each).to(device).eval()
        for each in ("fused_mha", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    return ours, eager


def batch(device, padding):
    is_token = torch.arange(LENGTH) < torch.tensor([[LENGTH], [9], [77]])
    is_token = {
        "none": torch.ones_like(is_token),
        "right": is_token,
        "left": is_token.flip(1),
        "holes": torch.rand(3, LENGTH) < 0.7,
    }[padding]
    inputs = {"input_ids": torch.randint(3, 99, (3, LENGTH)), "attention_mask": is_token.long()}
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def training_step(model, inputs, is_token=...):
    logits = model(**inputs, use_cache=False).logits[is_token]
    loss = logits.log_softmax(-1)[..., 5].mean()
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return logits, *gradients


def assert_same(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=1e-6 + 1e-4 * theirs.abs().max().item()
        )


def without_dense_masks():
    refuse = mock.Mock(side_effect=AssertionError("a dense mask was made"))
    return mock.patch.multiple(masking_utils, eager_mask=refuse, sdpa_mask=refuse)


@pytest.mark.parametrize("padding", ["none", "right", "left", "holes"])
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_gradients(device, name, padding):
    (ours, eager), inputs = pair_of_models(name, device), batch(device, padding)
    is_token = inputs["attention_mask"].bool()
    if name == "t5":
        inputs["decoder_input_ids"], is_token = inputs["input_ids"][:, :40], ...
    expected = training_step(eager, inputs, is_token)
    if name in (*BYPASSING, "llama4_text"):
        return assert_same(training_step(ours, inputs, is_token), expected)
    with without_dense_masks():
        assert_same(training_step(ours, inputs, is_token), expected)


@needs_gpu
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "bert", "t5"])
def test_models_run_on_kernels(name):
    ours, inputs = pair_of_models(name, "cuda")[0].bfloat16(), batch("cuda", "left")
    if name == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"]
    backends = set()

    def observed(*qkv, **options):
        backends.add(fused_mha.explain(*qkv, **options).backend)
        return fused_mha.attention(*qkv, **options)

    with mock.patch.object(fused_mha.integrations.transformers, "attention", observed):
        assert training_step(ours, inputs)[0].isfinite().all()
    assert backends == {kernel_family()}


def packed_batch(device):
    lengths = [60, 1, 89, 70, 80]
    positions = torch.cat([torch.arange(n) for n in lengths]).view(2, LENGTH).to(device)
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    inputs = {"input_ids": torch.randint(99, (2, LENGTH), device=device), "position_ids": positions}
    return inputs, {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}


@pytest.mark.parametrize("told_by", ["positions", "offsets", "offsets beside a mask"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_packed_documents(device, name, told_by):
    (ours, eager), (inputs, offsets) = pair_of_models(name, device), packed_batch(device)
    expected = training_step(eager, inputs, (slice(None), slice(-1)))
    if told_by != "positions":
        inputs |= {**offsets, "attention_mask": torch.ones_like(inputs["input_ids"])}
        inputs["attention_mask"][:, -1] = told_by == "offsets"
    with without_dense_masks():
        assert_same(training_step(ours, inputs, (slice(None), slice(-1))), expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss", "t5", "bloom"])
def test_generation(device, name, cache):
    inputs = {key: tensor[:, -14:] for key, tensor in batch(device, "left").items()}
    settings = {"min_new_tokens": 12, "max_new_tokens": 12, "decoder_start_token_id": 0}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    got, expected = (
        model.generate(**inputs, cache_implementation=cache, **settings).logits
        for model in pair_of_models(name, device)
    )
    assert_same(got, expected)


@pytest.mark.parametrize("kind", ["bool", "float", "edited"])
def test_masks_of_the_callers_own(device, kind):
    (ours, eager), inputs = pair_of_models("llama", device), batch(device, "none")
    visible = torch.ones(3, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).tril()
    visible[..., :30] = True
    inputs["attention_mask"] = torch.where(visible, 0, torch.finfo().min)
    expected = training_step(eager, inputs)
    if kind == "bool":
        inputs["attention_mask"] = visible
    elif kind == "edited":
        embeddings = torch.empty(3, LENGTH, 0, device=device)
        inputs["attention_mask"] = masking_utils.create_causal_mask(
            ours.config, embeddings, None, None
        )
        inputs["attention_mask"][..., :30] = 0
    assert_same(training_step(ours, inputs), expected)


@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_a_compiled_model(device, kind):
    torch.compiler.reset()
    ours, eager = pair_of_models("gemma2", device)
    inputs = batch(device, "right") if kind == "padded" else packed_batch(device)[0]
    is_token = inputs["attention_mask"].bool() if kind == "padded" else ...
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same(*(training_step(model, inputs, is_token) for model in (compiled, eager)))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_compiled_generation_takes_no_more_graphs_than_with_eager(device, name):
    inputs = {key: tensor[:, -4:] for key, tensor in batch(device, "holes").items()}
    inputs["attention_mask"][:, -1] = 1
    settings = {"min_new_tokens": 8, "max_new_tokens": 8, "cache_implementation": "static"}

    def generate(model):
        torch.compiler.reset()
        graphs = []
        config = transformers.CompileConfig(
            True, backend=lambda g, _: graphs.append(g) or g, mode=None
        )
        config._compile_all_devices = True
        return model.generate(**inputs, **settings, compile_config=config), len(graphs)

    (got, ours), (expected, theirs) = map(generate, pair_of_models(name, device))
    assert torch.equal(got, expected)
    assert 0 < ours <= theirs


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    models, inputs = pair_of_models("llama", device), batch(device, "right")
    models[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in models:
        model.train()(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
    assert_same(*([p.grad for p in model.parameters()] for model in models))


def eager_attention_forward(module, query, key, value, attention_mask, gate=None):
    """What `Gated` would run."""


class Gated(torch.nn.Module):
    pass


@pytest.mark.parametrize("keyword", ["gate", "indices", "head_mask", "output_attentions"])
def test_keywords_that_would_change_the_result_are_refused(keyword):
    x = torch.randn(1, 2, 5, 8)
    assert attend(Gated(), x, x, x, None, use_cache=True, **{keyword: None})[0].shape == (
        1,
        5,
        2,
        8,
    )
    with pytest.raises(NotImplementedError, match=keyword):
        attend(Gated(), x, x, x, None, **{keyword: torch.ones(1)})


SENTENCES = ["The tide came in.", "A lighthouse keeper wrote down every ship that passed the rocks"]


def pretrained(name, head=transformers.AutoModel):
    return [head.from_pretrained(name, attn_implementation=each) for each in ("fused_mha", "eager")]


def tokens(name, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **settings)
    return dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))


@pytest.mark.downloads
@torch.no_grad()
def test_pretrained_gpt2_generates_the_same_after_left_padding():
    name = "openai-community/gpt2"
    inputs = tokens(name, padding_side="left", pad_token="<|endoftext|>")
    models = pretrained(name, transformers.AutoModelForCausalLM)
    assert_same(*([model(**inputs).logits[inputs["attention_mask"].bool()]] for model in models))
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=12) for model in models))


@pytest.mark.downloads
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        "google/vit-base-patch16-224",
        "openai/whisper-tiny",
    ],
)
@torch.no_grad()
def test_pretrained_models(name):
    if "vit" in name:
        inputs = {
            "pixel_values": torch.rand(1, 3, 14, 14)
            .repeat_interleave(16, 2)
            .repeat_interleave(16, 3)
        }
    else:
        inputs = tokens(name)
    if "t5" in name or "whisper" in name:
        inputs |= {f"decoder_{key}": tensor for key, tensor in inputs.items()}
    if "whisper" in name:
        sweeps = [(torch.arange(n) / 400).square().sin().numpy() for n in (16000, 40000)]
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        del inputs["input_ids"], inputs["attention_mask"]
        inputs |= extractor(sweeps, sampling_rate=16000, return_tensors="pt")
    assert_same(*([model(**inputs).last_hidden_state] for model in pretrained(name)))
