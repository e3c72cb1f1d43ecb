"""The models of `dynchain_models` in PyTorch, with the same layers under the same names."""

import torch
import torch.nn.functional as F
from torch import nn

BATCH_NORM_EPS = 2e-5


class ConvNet(nn.Module):
    def __init__(self, side, classes, dropout):
        super().__init__()
        self.dropout = dropout
        self.conv1 = nn.Conv2d(1, 32, 3, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(32, BATCH_NORM_EPS)
        self.conv2 = nn.Conv2d(32, 64, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(64, BATCH_NORM_EPS)
        self.hidden = nn.Linear(64 * (side // 4) ** 2, 256)
        self.scores = nn.Linear(256, classes)

    def forward(self, x):
        h = F.max_pool2d(self.norm1(self.conv1(x)).relu_(), 2)
        h = F.max_pool2d(self.norm2(self.conv2(h)).relu_(), 2)
        return self.scores(F.dropout(F.relu(self.hidden(h.flatten(1))), self.dropout))


class MLP(nn.Module):
    def __init__(self, units, classes):
        super().__init__()
        self.first = nn.Linear(784, units)
        self.second = nn.Linear(units, units)
        self.scores = nn.Linear(units, classes)

    def forward(self, x):
        return self.scores(F.relu(self.second(F.relu(self.first(x)))))


class LanguageModel(nn.Module):
    time_major = True
    """cuDNN's own order, so the batch is transposed once, before any timing."""

    def __init__(self, words, units, dropout):
        super().__init__()
        self.dropout = dropout
        self.embed = nn.Embedding(words, units)
        self.lstm = nn.LSTM(units, units, 2, dropout=dropout)
        self.scores = nn.Linear(units, words)

    def forward(self, x):
        ys, _ = self.lstm(F.dropout(self.embed(x), self.dropout))
        return self.scores(F.dropout(ys.flatten(0, 1), self.dropout))


class ConvNorm(nn.Module):
    def __init__(self, inputs, outputs, ksize, stride=1, groups=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, ksize, stride, ksize // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs, BATCH_NORM_EPS)

    def forward(self, x):
        return self.norm(self.conv(x))


class ResidualBlock(nn.Module):
    def __init__(self, inputs, width, outputs, stride):
        super().__init__()
        self.narrow = ConvNorm(inputs, width, 1) if width != outputs else None
        self.middle = ConvNorm(width if width != outputs else inputs, width, 3, stride)
        self.last = ConvNorm(width, outputs, 1 if width != outputs else 3)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride) if (inputs, stride) != (outputs, 1) else None

    def forward(self, x):
        h = x if self.narrow is None else self.narrow(x).relu_()
        h = self.last(self.middle(h).relu_())
        h += x if self.shortcut is None else self.shortcut(x)
        return h.relu_()


class ResNet(nn.Module):
    def __init__(self, depths, bottleneck, width, classes):
        super().__init__()
        self.stem = ConvNorm(3, width, 7, 2)
        self.blocks = nn.Sequential()
        channels = width
        for stage, depth in enumerate(depths):
            outputs = (width << stage) * (4 if bottleneck else 1)
            for i in range(depth):
                self.blocks.append(ResidualBlock(channels, width << stage, outputs, 2 if stage and not i else 1))
                channels = outputs
        self.scores = nn.Linear(channels, classes)

    def forward(self, x):
        h = self.blocks(F.max_pool2d(self.stem(x).relu_(), 3, 2, 1))
        return self.scores(F.adaptive_avg_pool2d(h, 1).flatten(1))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, width, outputs, stride):
        super().__init__()
        self.skips = (inputs, stride) == (outputs, 1)
        self.widen = ConvNorm(inputs, width, 1) if width != inputs else None
        self.middle = ConvNorm(width, width, 3, stride, width)
        self.last = ConvNorm(width, outputs, 1)

    def forward(self, x):
        h = F.relu6(self.middle(x if self.widen is None else F.relu6(self.widen(x), True)), True)
        return self.last(h) + x if self.skips else self.last(h)


class MobileNet(nn.Module):
    def __init__(self, blocks, units, classes):
        super().__init__()
        self.stem = ConvNorm(3, blocks[0][0], 3, 2)
        self.blocks = nn.Sequential(*[InvertedResidual(*sizes) for sizes in blocks])
        self.head = ConvNorm(blocks[-1][2], units, 1)
        self.scores = nn.Linear(units, classes)

    def forward(self, x):
        return self.scores(F.relu6(self.head(self.blocks(F.relu6(self.stem(x), True))), True).mean((2, 3)))


class TransformerBlock(nn.Module):
    def __init__(self, heads, units):
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(units)
        self.qkv = nn.Linear(units, 3 * units)
        self.project = nn.Linear(units, units)
        self.norm2 = nn.LayerNorm(units)
        self.up = nn.Linear(units, 4 * units)
        self.down = nn.Linear(4 * units, units)

    def forward(self, x):
        batch, length, _ = x.shape
        qkv = self.qkv(self.norm1(x)).view(batch, length, 3, self.heads, -1)
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        x = x + self.project(attended.reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class GPT2(nn.Module):
    def __init__(self, words, context, layers, heads, units):
        super().__init__()
        self.embed = nn.Embedding(words, units)
        self.positions = nn.Embedding(context, units)
        self.blocks = nn.Sequential(*[TransformerBlock(heads, units) for _ in range(layers)])
        self.norm = nn.LayerNorm(units)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, x):
        h = self.blocks(self.embed(x) + self.positions.weight)
        return F.linear(self.norm(h).flatten(0, 1), self.embed.weight)


class UNetStage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm = nn.GroupNorm(4, outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)

    def forward(self, x):
        return F.leaky_relu(self.conv2(F.silu(self.norm(self.conv1(x)))), 0.1)


class UNet(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        widths = [width, 2 * width, 4 * width]
        self.down = nn.ModuleList(map(UNetStage, [3, *widths], widths))
        self.bottom = UNetStage(4 * width, 8 * width)
        self.widen = nn.ModuleList([nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[::-1]])
        self.up = nn.ModuleList([UNetStage(2 * n, n) for n in widths[::-1]])
        self.scores = nn.Conv2d(width, classes, 1)

    def forward(self, x):
        skipped = []
        for stage in self.down:
            skipped.append(stage(x))
            x = F.avg_pool2d(skipped[-1], 2)
        x = self.bottom(x)
        for widen, stage in zip(self.widen, self.up):
            x = stage(torch.cat([widen(x), skipped.pop()], 1))
        return self.scores(x)


class Attention(nn.Module):
    def __init__(self, units, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(units, 3 * units)
        self.out = nn.Linear(units, units)

    def forward(self, x):
        q, k, v = self.qkv(x).view(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape))


class EncoderBlock(nn.Module):
    def __init__(self, heads, units):
        super().__init__()
        self.norm1 = nn.LayerNorm(units)
        self.attention = Attention(units, heads)
        self.norm2 = nn.LayerNorm(units)
        self.up = nn.Linear(units, 4 * units)
        self.down = nn.Linear(4 * units, units)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class VisionTransformer(nn.Module):
    def __init__(self, side, patch, layers, heads, units, classes):
        super().__init__()
        self.patches = nn.Conv2d(3, units, patch, patch)
        self.positions = nn.Embedding((side // patch) ** 2, units)
        self.blocks = nn.Sequential(*[EncoderBlock(heads, units) for _ in range(layers)])
        self.norm = nn.LayerNorm(units)
        self.scores = nn.Linear(units, classes)

    def forward(self, x):
        h = self.patches(x).flatten(2).transpose(1, 2) + self.positions.weight
        return self.scores(self.norm(self.blocks(h)).mean(1))
