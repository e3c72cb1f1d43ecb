"""Draws docs/speed.svg from the table of compiled steps in docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
NAMES = {
    "fashion": "small ConvNet, float32",
    "mlp": "MLP, TF32",
    "lstm": "LSTM language model, TF32",
    "resnet18": "ResNet-18 on 32x32, bf16",
    "resnet50": "ResNet-50, bf16",
    "gpt2": "GPT-2 124M, bf16",
    "unet": "U-Net, bf16",
    "mobilenet": "MobileNetV2, bf16",
    "vit": "ViT-S/16, bf16 (a control)",
    "llama": "Llama, bf16",
    "llama_by_hand": "Llama with its norms written out, bf16",
    "dit": "DiT-S/2, bf16",
    "convnext": "ConvNeXt-T, bf16",
    "seq2seq": "GRU with attention, written out, TF32",
    "pinn": "PINN for Burgers' equation, TF32",
    "gat": "graph attention, TF32 (a control)",
    "dlrm": "DLRM, TF32 (a control)",
    "wavenet": "WaveNet, bf16 (a control)",
    "nerf": "NeRF, bf16 (a control)",
}


def read_ratios():
    """PyTorch's time over dynchain's, by model."""
    section = (DOCS / "benchmarks.md").read_text().split("### Compiled steps")[1].split("\n#")[0]
    rows = re.findall(r"^\| `(\w+)` \| [\d.]+ \| [\d.]+ \| ([\d.]+) \|", section, re.MULTILINE)
    return {model: float(ratio) for model, ratio in rows}


def draw(by_model):
    figure = Figure((7.5, 1 + 0.3 * len(by_model)), layout="constrained")
    axes = figure.subplots()
    models, ratios = zip(*sorted(by_model.items(), key=lambda item: item[1]))
    bars = axes.barh([NAMES[model] for model in models], ratios, 0.65, color="#2a6fb0")
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=4, bbox={"color": "white", "pad": 1})
    axes.axvline(1, color="#d9622b", linestyle="--", label="torch.compile\nin a CUDA graph", zorder=2)
    axes.legend(loc="lower right", frameon=False)
    axes.set(xlim=(0, 1.12 * max(ratios)), xlabel="PyTorch's time over dynchain's; longer is faster")
    axes.set_title("A compiled training step on an NVIDIA H100", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        draw(read_ratios()).savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
