"""The benchmark models in dynchain. Each gives scores (examples, classes, ...); `torch_models` has its twin."""

import dynchain
import dynchain.functions as F
import dynchain.links as L


class ConvNet(dynchain.Chain):
    """The network of `dynchain demo`."""

    def __init__(self, side, classes, dropout):
        super().__init__()
        self.dropout = dropout
        with self.init_scope():
            self.conv1 = L.Convolution2D(1, 32, 3, pad=1, nobias=True)
            self.norm1 = L.BatchNormalization(32)
            self.conv2 = L.Convolution2D(32, 64, 3, pad=1, nobias=True)
            self.norm2 = L.BatchNormalization(64)
            self.hidden = L.Linear(64 * (side // 4) ** 2, 256)
            self.scores = L.Linear(256, classes)

    def forward(self, x):
        h = F.max_pooling_2d(F.relu(self.norm1(self.conv1(x))), 2)
        h = F.max_pooling_2d(F.relu(self.norm2(self.conv2(h))), 2)
        return self.scores(F.dropout(F.relu(self.hidden(h)), self.dropout))


class MLP(dynchain.Chain):
    def __init__(self, units, classes):
        super().__init__()
        with self.init_scope():
            self.first = L.Linear(784, units)
            self.second = L.Linear(units, units)
            self.scores = L.Linear(units, classes)

    def forward(self, x):
        return self.scores(F.relu(self.second(F.relu(self.first(x)))))


class LanguageModel(dynchain.Chain):
    def __init__(self, words, units, dropout):
        super().__init__()
        self.dropout = dropout
        with self.init_scope():
            self.embed = L.EmbedID(words, units)
            self.lstm = L.NStepLSTM(2, units, units, dropout)
            self.scores = L.Linear(units, words)

    def forward(self, x):
        _, _, ys = self.lstm(None, None, F.separate(F.dropout(self.embed(x), self.dropout)))
        return self.scores(F.dropout(F.concat(ys, 0), self.dropout))


class ConvNorm(dynchain.Chain):
    def __init__(self, inputs, outputs, ksize, stride=1, groups=1):
        super().__init__()
        with self.init_scope():
            self.conv = L.Convolution2D(inputs, outputs, ksize, stride, ksize // 2, nobias=True, groups=groups)
            self.norm = L.BatchNormalization(outputs)

    def forward(self, x):
        return self.norm(self.conv(x))


class ResidualBlock(dynchain.Chain):
    def __init__(self, inputs, width, outputs, stride):
        super().__init__()
        with self.init_scope():
            self.narrow = ConvNorm(inputs, width, 1) if width != outputs else None
            self.middle = ConvNorm(width if width != outputs else inputs, width, 3, stride)
            self.last = ConvNorm(width, outputs, 1 if width != outputs else 3)
            self.shortcut = ConvNorm(inputs, outputs, 1, stride) if (inputs, stride) != (outputs, 1) else None

    def forward(self, x):
        h = x if self.narrow is None else F.relu(self.narrow(x))
        h = self.last(F.relu(self.middle(h)))
        return F.relu(h + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(dynchain.Chain):
    def __init__(self, depths, bottleneck, width, classes):
        super().__init__()
        with self.init_scope():
            self.stem = ConvNorm(3, width, 7, 2)
            self.blocks = dynchain.ChainList()
            channels = width
            for stage, depth in enumerate(depths):
                outputs = (width << stage) * (4 if bottleneck else 1)
                for i in range(depth):
                    self.blocks.append(ResidualBlock(channels, width << stage, outputs, 2 if stage and not i else 1))
                    channels = outputs
            self.scores = L.Linear(channels, classes)

    def forward(self, x):
        h = F.max_pooling_2d(F.relu(self.stem(x)), 3, 2, 1, cover_all=False)
        for block in self.blocks:
            h = block(h)
        return self.scores(F.mean(h, (2, 3)))


class InvertedResidual(dynchain.Chain):
    def __init__(self, inputs, width, outputs, stride):
        super().__init__()
        self.skips = (inputs, stride) == (outputs, 1)
        with self.init_scope():
            self.widen = ConvNorm(inputs, width, 1) if width != inputs else None
            self.middle = ConvNorm(width, width, 3, stride, width)
            self.last = ConvNorm(width, outputs, 1)

    def forward(self, x):
        h = F.relu6(self.middle(x if self.widen is None else F.relu6(self.widen(x))))
        return self.last(h) + x if self.skips else self.last(h)


class MobileNet(dynchain.Chain):
    def __init__(self, blocks, units, classes):
        super().__init__()
        with self.init_scope():
            self.stem = ConvNorm(3, blocks[0][0], 3, 2)
            self.blocks = dynchain.Sequential(*[InvertedResidual(*sizes) for sizes in blocks])
            self.head = ConvNorm(blocks[-1][2], units, 1)
            self.scores = L.Linear(units, classes)

    def forward(self, x):
        return self.scores(F.mean(F.relu6(self.head(self.blocks(F.relu6(self.stem(x))))), (2, 3)))


class TransformerBlock(dynchain.Chain):
    def __init__(self, heads, units, initializer):
        super().__init__()
        self.heads = heads
        with self.init_scope():
            self.norm1 = L.LayerNormalization(units, 1e-5)
            self.qkv = L.Linear(units, 3 * units, initialW=initializer)
            self.project = L.Linear(units, units, initialW=initializer)
            self.norm2 = L.LayerNormalization(units, 1e-5)
            self.up = L.Linear(units, 4 * units, initialW=initializer)
            self.down = L.Linear(4 * units, units, initialW=initializer)

    def forward(self, x):
        batch, length, _ = x.shape
        qkv = self.qkv(self.norm1(x), n_batch_axes=2).reshape(batch, length, 3, self.heads, -1)
        q, k, v = (F.swapaxes(part, 1, 2) for part in F.separate(qkv, 2))
        attended = F.swapaxes(F.scaled_dot_product_attention(q, k, v, causal=True), 1, 2)
        x = x + self.project(attended.reshape(x.shape), n_batch_axes=2)
        return x + self.down(F.gelu(self.up(self.norm2(x), n_batch_axes=2), "tanh"), n_batch_axes=2)


class GPT2(dynchain.Chain):
    def __init__(self, words, context, layers, heads, units):
        super().__init__()
        initializer = dynchain.initializers.Normal(0.02)
        with self.init_scope():
            self.embed = L.EmbedID(words, units, initializer)
            self.positions = L.EmbedID(context, units, initializer)
            self.blocks = dynchain.ChainList(*[TransformerBlock(heads, units, initializer) for _ in range(layers)])
            self.norm = L.LayerNormalization(units, 1e-5)

    def forward(self, x):
        h = self.embed(x) + self.positions.W
        for block in self.blocks:
            h = block(h)
        return F.linear(self.norm(h).reshape(x.size, -1), self.embed.W)


class UNetStage(dynchain.Chain):
    def __init__(self, inputs, outputs):
        super().__init__()
        with self.init_scope():
            self.conv1 = L.Convolution2D(inputs, outputs, 3, pad=1)
            self.norm = L.GroupNormalization(4, outputs)
            self.conv2 = L.Convolution2D(outputs, outputs, 3, pad=1)

    def forward(self, x):
        return F.leaky_relu(self.conv2(F.silu(self.norm(self.conv1(x)))), 0.1)


class UNet(dynchain.Chain):
    def __init__(self, width, classes):
        super().__init__()
        widths = [width, 2 * width, 4 * width]
        with self.init_scope():
            self.down = dynchain.ChainList(*map(UNetStage, [3, *widths], widths))
            self.bottom = UNetStage(4 * width, 8 * width)
            self.widen = dynchain.ChainList(*[L.Deconvolution2D(2 * n, n, 2, 2) for n in widths[::-1]])
            self.up = dynchain.ChainList(*[UNetStage(2 * n, n) for n in widths[::-1]])
            self.scores = L.Convolution2D(width, classes, 1)

    def forward(self, x):
        skipped = []
        for stage in self.down:
            skipped.append(stage(x))
            x = F.average_pooling_2d(skipped[-1], 2)
        x = self.bottom(x)
        for widen, stage in zip(self.widen, self.up):
            x = stage(F.concat([widen(x), skipped.pop()]))
        return self.scores(x)


class EncoderBlock(dynchain.Chain):
    def __init__(self, heads, units):
        super().__init__()
        with self.init_scope():
            self.norm1 = L.LayerNormalization(units, 1e-5)
            self.attention = L.MultiHeadAttention(units, heads)
            self.norm2 = L.LayerNormalization(units, 1e-5)
            self.up = L.Linear(units, 4 * units)
            self.down = L.Linear(4 * units, units)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(F.gelu(self.up(self.norm2(x), n_batch_axes=2)), n_batch_axes=2)


class VisionTransformer(dynchain.Chain):
    def __init__(self, side, patch, layers, heads, units, classes):
        super().__init__()
        with self.init_scope():
            self.patches = L.Convolution2D(3, units, patch, patch)
            self.positions = L.EmbedID((side // patch) ** 2, units)
            self.blocks = dynchain.Sequential(*[EncoderBlock(heads, units) for _ in range(layers)])
            self.norm = L.LayerNormalization(units, 1e-5)
            self.scores = L.Linear(units, classes)

    def forward(self, x):
        h = self.patches(x).transpose(0, 2, 3, 1).reshape(len(x), *self.positions.W.shape) + self.positions.W
        return self.scores(F.mean(self.norm(self.blocks(h)), 1))
