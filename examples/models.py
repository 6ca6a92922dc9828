"""Time and peak memory of whole models, with PyTorch's SDPA and with fused_mha.

The weights are random. It needs the `transformers` extra, and a GPU unless `--tiny` is given.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import roformer
import torch
import transformers

import fused_mha

Step = Callable[[], object]


class Workloads:
    """Each method makes one step, for an `attn_implementation`."""

    def __init__(self, is_tiny: bool) -> None:
        self.tokens, self.shrink = (256, 32) if is_tiny else (8192, 1)

    def _model(self, head: Any, config: Any, attention: str) -> Any:
        config.num_hidden_layers = max(config.num_hidden_layers // self.shrink, 1)
        return head.from_config(config, attn_implementation=attention, dtype=torch.bfloat16)

    def _llama(self, attention: str) -> Any:
        """The layers of Llama 3.2 1B, with a vocabulary of 32,000."""
        config = transformers.AutoConfig.for_model(
            "llama",
            hidden_size=2048 // self.shrink,
            intermediate_size=8192 // self.shrink,
            num_hidden_layers=16,
            num_attention_heads=32,
            num_key_value_heads=8,
            vocab_size=32000 // self.shrink,
            max_position_embeddings=self.tokens,
            pad_token_id=0,
        )
        return self._model(transformers.AutoModelForCausalLM, config, attention)

    @staticmethod
    def _training(model: Any, **inputs: Any) -> Step:
        def step() -> None:
            model(**inputs).loss.backward()
            model.zero_grad()

        model.train()
        return step

    @staticmethod
    def _padded(batch: int, length: int) -> dict[str, torch.Tensor]:
        """Lengths fall evenly from all to a quarter."""
        is_token = torch.arange(length) < torch.linspace(length, length / 4, batch)[:, None]
        return {
            "input_ids": torch.randint(3, 999, is_token.shape),
            "attention_mask": is_token.long(),
        }

    def llama_padded(self, attention: str) -> Step:
        inputs = self._padded(2, self.tokens)
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        return self._training(self._llama(attention), **inputs, labels=labels, use_cache=False)

    def llama_packed(self, attention: str) -> Step:
        """Documents have 700 tokens on average."""
        index = torch.arange(self.tokens)
        starts = (index * (torch.rand(2, self.tokens) < 1 / 700)).cummax(1).values
        ids = torch.randint(3, 999, starts.shape)
        inputs = {"input_ids": ids, "labels": ids, "position_ids": index - starts}
        return self._training(self._llama(attention), **inputs, use_cache=False)

    def llama_generation(self, attention: str) -> Step:
        """32 tokens after 8 left-padded prompts."""
        prompts = {name: t.flip(1) for name, t in self._padded(8, self.tokens // 4).items()}
        model = self._llama(attention).eval()
        return partial(model.generate, **prompts, min_new_tokens=32, max_new_tokens=32)

    def bert(self, attention: str) -> Step:
        """BERT-base, with its dropout."""
        head, inputs = (
            transformers.AutoModelForMaskedLM,
            self._padded(64 // self.shrink, self.tokens // 16),
        )
        model = self._model(head, transformers.BertConfig(), attention)
        return self._training(model, **inputs, labels=inputs["input_ids"])

    def vit(self, attention: str) -> Step:
        """ViT-B/16."""
        head, batch = transformers.AutoModelForImageClassification, 128 // self.shrink
        model = self._model(head, transformers.ViTConfig(), attention)
        images = torch.randn(batch, 3, 224, 224, dtype=torch.bfloat16)
        return self._training(model, pixel_values=images, labels=torch.randint(2, (batch,)))

    def roformer(self, attention: str) -> Step:
        """In float32. It calls PyTorch's function, and `patch_sdpa` turns that into ours."""
        block = roformer.Block().requires_grad_(False)
        audio = roformer.synthesise(8 / self.shrink).float()
        return partial(block, audio, roformer.pytorch_attention)


def measure(step: Step, repeats: int) -> str:
    """After one step to warm up."""
    times, on_gpu = [], torch.cuda.is_available()
    for index in range(1 + repeats):
        if on_gpu and index == 1:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        step()
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    memory = f"{torch.cuda.max_memory_allocated() / 1e9:.2f}" if on_gpu else "-"
    return f"{1e3 * statistics.median(times[1:]):14.1f}{memory:>8}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="shrink every model, for a CPU")
    is_tiny, on_gpu = parser.parse_args().tiny, torch.cuda.is_available()
    if not is_tiny and not on_gpu:
        parser.error("without a GPU, pass --tiny")
    fused_mha.integrations.transformers.register()
    workloads = Workloads(is_tiny)
    print(f"On {torch.cuda.get_device_name() if on_gpu else 'the CPU'}")
    print(f"{'':18}{'sdpa, ms':>14}{'GB':>8}{'fused_mha, ms':>14}{'GB':>8}")
    for name in ("llama_padded", "llama_packed", "llama_generation", "bert", "vit", "roformer"):
        row = f"{name:18}"
        for attention in ("sdpa", "fused_mha"):
            torch.manual_seed(0)
            with torch.device("cuda" if on_gpu else "cpu"):
                step = getattr(workloads, name)(attention)
            patches = (name, attention) == ("roformer", "fused_mha")
            with fused_mha.patch_sdpa() if patches else nullcontext():
                row += measure(step, 1 if is_tiny else 5)
            del step
        print(row, flush=True)


if __name__ == "__main__":
    main()
