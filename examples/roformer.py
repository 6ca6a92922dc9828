"""What the dtype of attention does to audio, in a band-split rotary transformer block.

The block attends along time and then along frequency, and masks the spectrogram of a WAV file. Its
weights are random. Only attention changes dtype, and the audio is compared with a float64 run.
"""

import argparse
import itertools
import math
import wave
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.benchmark import Timer

import fused_mha

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes and gives `[batch, length, heads, head size]`."""

RATE, WINDOW, HOP = 44100, 2048, 441
BANDS, HEADS, HEAD_SIZE = 62, 8, 64
WIDTH = HEADS * HEAD_SIZE
SCORE_SIZE = 3  # Trained models have scores about so large, and freshly initialised ones far less.


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def in_dtype(attend: Attend, dtype: torch.dtype, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend(q.to(dtype), k.to(dtype), v.to(dtype)).to(q.dtype)


def rotate(x: Tensor) -> Tensor:
    """Rotary position embedding, with exact angles."""
    steps = partial(torch.arange, dtype=torch.float64, device=x.device)
    angles = steps(x.shape[1])[:, None, None] * 1e4 ** (-steps(0, HEAD_SIZE, 2) / HEAD_SIZE)
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * (1j * angles).exp().to(pairs.dtype)).flatten(-2)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        nn.init.normal_(self.qkv.weight, std=(SCORE_SIZE / WIDTH) ** 0.5)
        self.feed_forward = nn.Sequential(
            nn.RMSNorm(WIDTH, 1e-8), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        projected = self.qkv(F.rms_norm(x, [WIDTH], eps=1e-8))
        q, k, v = projected.unflatten(-1, (3, HEADS, HEAD_SIZE)).unbind(2)
        x = x + self.out(attend(rotate(q), rotate(k), v).flatten(2))
        return x + self.feed_forward(x)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        bins = WINDOW // 2 + 1
        edges = [2 * i + round((bins - 2 * BANDS) * (i / BANDS) ** 4) for i in range(BANDS + 1)]
        self.sizes = [2 * (high - low) for low, high in itertools.pairwise(edges)]
        self.split = nn.ModuleList(nn.Linear(size, WIDTH) for size in self.sizes)
        self.masks = nn.ModuleList(nn.Linear(WIDTH, size) for size in self.sizes)
        self.time, self.frequency = Layer(), Layer()

    def forward(self, audio: Tensor, attend: Attend) -> Tensor:
        """`audio` is `[channels, samples]`."""
        window = torch.hann_window(WINDOW, dtype=audio.dtype, device=audio.device)
        spectrum = torch.stft(audio, WINDOW, HOP, window=window, return_complex=True)
        bands = torch.view_as_real(spectrum.mT).flatten(2).split(self.sizes, 2)
        x = torch.stack([embed(band) for embed, band in zip(self.split, bands, strict=True)], 1)
        for layer in (self.time, self.frequency):
            x = layer(x.flatten(0, 1), attend).view_as(x).transpose(1, 2).contiguous()
        bands = F.rms_norm(x, [WIDTH], eps=1e-8).unbind(1)
        mask = torch.cat([make(band) for make, band in zip(self.masks, bands, strict=True)], 2)
        masked = spectrum * torch.view_as_complex(mask.unflatten(2, (-1, 2))).mT
        return torch.istft(masked, WINDOW, HOP, window=window, length=audio.shape[1])


def synthesise(seconds: float) -> Tensor:
    """Plucked notes over a little noise, in stereo."""
    time = torch.arange(round(seconds * RATE), dtype=torch.float64) / RATE
    pitch = 220 * 2 ** (torch.randint(24, (2, math.ceil(4 * seconds) + 1)) / 12)
    phase = 2 * math.pi * pitch[:, (4 * time).long()] * time
    notes = torch.stack([(n * phase).sin() / n for n in range(1, 9)]).sum(0)
    return 0.3 * notes * (-12 * (time % 0.25)).exp() + 0.003 * torch.randn_like(notes)


def read_wav(path: str, seconds: float) -> Tensor:
    with wave.open(path) as file:
        frames = file.readframes(round(seconds * file.getframerate()))
        channels, width = file.getnchannels(), file.getsampwidth()
    samples = torch.frombuffer(bytearray(frames), dtype=torch.uint8).view(-1, channels, width)
    fraction = (samples * 256.0 ** torch.arange(-width, 0, dtype=torch.float64)).sum(2).T
    return 2 * (fraction if width == 1 else (fraction + 0.5) % 1) - 1  # Only 8 bits are unsigned.


def milliseconds(function: Callable[[], object]) -> float:
    timer = Timer("function()", globals={"function": function}, num_threads=torch.get_num_threads())
    return 1e3 * timer.blocked_autorange(min_run_time=0.1).median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", nargs="?", help="a PCM WAV file; by default one is synthesised")
    parser.add_argument("--seconds", type=float, default=8, help="how much of it; default 8")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    try:
        seconds = arguments.seconds
        audio = read_wav(arguments.wav, seconds) if arguments.wav else synthesise(seconds)
    except (OSError, EOFError, ValueError, wave.Error) as error:
        parser.error(f"cannot read {arguments.wav}: {error}")
    if audio.shape[1] < WINDOW:
        parser.error(f"it needs at least {WINDOW} samples, got {audio.shape[1]}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    block, audio = Block().requires_grad_(False).to(device), audio.float().to(device)
    exact = block.double()(audio.double(), fused_mha.attention)
    block.float()
    calls: list[tuple[Tensor, ...]] = []

    def recording(*qkv: Tensor) -> Tensor:
        calls.append(qkv)
        return fused_mha.attention(*qkv)

    block(audio, recording)
    print(f"On {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    print(f"Attention over {' and '.join(str(list(q.shape)) for q, _, _ in calls)}")
    print("dtype     by         attention ms  block ms  SNR dB")
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for name, function in (("fused_mha", fused_mha.attention), ("PyTorch", pytorch_attention)):
            run = partial(block, audio, partial(in_dtype, function, dtype))
            ratio = 20 * (exact.norm() / (run() - exact).norm()).log10()
            alone = sum(milliseconds(partial(function, *(t.to(dtype) for t in c))) for c in calls)
            label = str(dtype).removeprefix("torch.")
            print(f"{label:10}{name:11}{alone:12.2f}{milliseconds(run):10.2f}{ratio:8.1f}")


if __name__ == "__main__":
    main()
