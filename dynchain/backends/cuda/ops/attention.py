"""A program's instructions for attention on the kernels of `attention.cuh`.

Unlike cuDNN's, those can drop the weights that `F.dropout` would, and leave out the tiles that a bias hides.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from dynchain.backends.array_ops import COPY, multiply
from dynchain.backends.cuda.runtime import hopper
from dynchain.backends.cuda.runtime.hopper import BOX
from dynchain.backends.cuda.runtime.kernel import blocks, c_type, generated
from dynchain.backends.formulas import formula
from dynchain.backends.ir.program import Call, Instruction, Launcher, Map, Reduce
from dynchain.backends.ir.scalar import equal, where
from dynchain.backends.ir.views import POSITIONS, View, view_of
from dynchain.backends.layout import HEADS_INSIDE, dense_view
from dynchain.backends.specs.spelled_out import Dropout
from dynchain.utils._dtypes import Shape, float32

_THREADS, _STAGES, _LARGEST_HEAD = 128, 2, 128
_BOX_BYTES, _SPARE_BYTES = 2 * BOX * BOX, 1024
_MAPPED = "q", "k", "v", "bias", "y", "gy", "first_result", "second_result"
_OF_LINES = {"after": "max", "from_the_end": "max", "zeros": "sum"}
_POINTED_TO = "log_totals", "dots", "kept", *_OF_LINES, "seed", "counter"
_HIDDEN = -5e4
_HEADER = """using H = {type};
constexpr int STEPS = {steps[0]}, VALUE_STEPS = {steps[1]};
constexpr int FORWARD_BLOCKS = {blocks[0]}, QUERY_BLOCKS = {blocks[1]}, KEY_BLOCKS = {blocks[2]};
constexpr bool HAS_BIAS = {has_bias:d}, IS_CAUSAL = {is_causal:d}, DROPS = {drops:d}, IN_FOURS = {in_fours:d};
constexpr bool TRAINS_BIAS = {trains_bias:d}, CHOOSES = {chooses:d};
constexpr float HIDDEN = {hidden};
#include "attention.cuh"
"""


@formula
def _reach(bias: Any, position: Any, count: Any) -> Any:
    is_hidden = bias < _HIDDEN
    return where(is_hidden, 0, position + 1), where(is_hidden, 0, count - position), where(equal(bias, 0), 1, 0)


def _with_aligned_rows(shape: Shape, dtype: numpy.dtype) -> View:
    return dense_view((*shape[:3], blocks(shape[3], 8) * 8), dtype).narrowed(3, 0, shape[3])


def is_usual_scale(scale: float) -> bool:
    """Under a larger one, a row's saved logarithm has too few digits for backward. A smaller one may vanish."""
    return 1e-30 <= scale <= 1e3


class Choice(NamedTuple):
    """What `F.where` needs. A bias of up to 0 is added to its score, and a positive one, negated, replaces it.

    A score that is replaced or hidden gets no gradient. A query that sees no key gets NaN, or 0 with `zeroes_blind`.
    With `zeroes_nan`, so does any query whose weights are NaN.
    """

    zeroes_blind: bool = False
    zeroes_nan: bool = False


class OwnAttention:
    """The views have four axes, and all but the bias have aligned rows. That is finite, and no row's largest is huge.

    With a `lead`, query i sees the keys up to i + lead. Keys and values may have fewer heads than the queries. A bias
    with fewer samples or heads is tiled.
    """

    def __init__(
        self,
        q: View,
        k: View,
        v: View,
        bias: View | None,
        scale: float,
        dropout: Dropout | None = None,
        lead: int | None = None,
        y: View | None = None,
        choice: Choice | None = None,
    ) -> None:
        (samples, self._heads, self._queries, _), (_, self._key_heads, self._keys, _) = q.shape, k.shape
        self._matrices, self._sizes = samples * self._heads, (q.shape[3], v.shape[3])
        self._bias, self._scale, self._dropout, self._lead, self._choice = bias, scale, dropout, lead, choice
        self._inputs = {"q": q, "k": k, "v": v} | ({"bias": bias} if bias else {})
        self._y = y or dense_view((*q.shape[:3], v.shape[3]), q.dtype, HEADS_INSIDE)
        self._rows = self._matrices * blocks(self._queries, BOX) * BOX
        self._saved = {"log_totals": dense_view((self._rows,), float32)}
        if dropout:
            self._saved["kept"] = dense_view((self._rows * 2 * blocks(self._keys, BOX),), numpy.dtype("uint32"))

    def is_faster(self, is_training: bool) -> bool:
        """Than cuDNN's. Backward needs no second pass, but takes seven products for five, which tells on many keys."""
        seen = self._keys if self._lead is None else (self._keys + self._lead) // 2
        return bool(self._bias) or (is_training and seen <= (4096 if max(self._sizes) <= BOX else 512))

    def declines(self, is_training: bool) -> str | None:
        if not hopper.is_present():
            return "dynchain's kernels are for Hopper"
        if any(size % 8 or size > _LARGEST_HEAD for size in self._sizes):
            return f"dynchain's kernels take head sizes that are multiples of 8, up to {_LARGEST_HEAD}"
        is_usual = is_usual_scale(self._scale) and (self._lead or 0) >= 0 and max(self._queries, self._keys) < 1 << 24
        return None if is_usual else "its scale or its lengths are out of range"

    def forward(self, instructions: list[Instruction]) -> View:
        if (bias := self._bias) and not bias.has_aligned_rows:
            self._inputs["bias"] = _with_aligned_rows(bias.shape, bias.dtype)
            instructions.append(Map(COPY, (bias,), (self._inputs["bias"],)))
        self._of_queries = self._visible(3, instructions)
        key = {"seed": self._dropout.seed, "counter": self._dropout.counter} if self._dropout else {}
        outputs = {"first_result": self._y} | self._saved
        instructions.append(self._call("own_attention", self._of_queries | key, outputs, self._queries, 4))
        return self._y

    def backward(
        self, gy: View, instructions: list[Instruction], out: Sequence[View] = (), of_bias: View | None = None
    ) -> Sequence[View]:
        """The gradients of q, k and v. That of the bias, for each sample and head, is left in `of_bias`."""
        gs = {"second_result": _with_aligned_rows(of_bias.shape, gy.dtype)} if of_bias else {}
        gq, *wanted = out or [dense_view(self._inputs[name].shape, gy.dtype, HEADS_INSIDE) for name in "qkv"]
        gk, gv = (x if self._key_heads == self._heads else self._for_each_head(x) for x in wanted)
        given, dots = self._saved | {"gy": gy}, {"dots": dense_view((self._rows,), float32)}
        of_queries, of_keys = self._of_queries | {"y": self._y}, self._visible(2, instructions) | dots
        instructions += (
            self._call("own_attention_gq", given | of_queries, {"first_result": gq} | gs | dots, self._queries, 6),
            self._call(
                "own_attention_gk_gv", given | of_keys, {"first_result": gk, "second_result": gv}, self._keys, 8
            ),
        )
        instructions += [_sum_of_groups(terms, total) for terms, total in zip((gk, gv), wanted) if terms is not total]
        if of_bias:
            instructions.append(Map(multiply, (*gs.values(), self._dropout.factor if self._dropout else 1), (of_bias,)))
        return gq, *wanted

    def _for_each_head(self, x: View) -> View:
        return dense_view((x.shape[0], self._heads, *x.shape[2:]), x.dtype, HEADS_INSIDE)

    def _visible(self, axis: int, instructions: list[Instruction]) -> dict[str, View]:
        """Where each of the bias's lines along `axis` stops showing anything, from either end; and its zeros."""
        if (bias := self._bias) is None:
            return {}
        positions = view_of(POSITIONS, 0, bias.shape, tuple([int(i == axis) for i in range(4)]), numpy.dtype("int32"))
        counts = tuple([dense_view(bias.shape, float32) for _ in _OF_LINES])
        instructions.append(Map(_reach, (bias, positions, bias.shape[axis]), counts))
        ends = [dense_view(tuple([1 if i == axis else n for i, n in enumerate(bias.shape)]), float32) for _ in counts]
        instructions += map(Reduce, _OF_LINES.values(), counts, [end._replace(shape=bias.shape) for end in ends])
        return dict(zip(_OF_LINES, ends))

    def _kernel(self, name: str, trains_bias: bool) -> Any:
        key_boxes, value_boxes = (blocks(size, BOX) for size in self._sizes)
        own, staged = key_boxes + value_boxes * (name != "own_attention"), key_boxes + value_boxes + bool(self._bias)
        source = _HEADER.format(
            type=c_type(self._y.dtype),
            steps=[blocks(size, 16) for size in self._sizes],
            blocks=(2, 2, 2) if max(self._sizes) > BOX else (3, 3, 3) if self._bias else (4, 4, 3),
            has_bias=bool(self._bias),
            is_causal=self._lead is not None,
            trains_bias=trains_bias,
            chooses=self._choice is not None,
            drops=bool(self._dropout),
            hidden=_HIDDEN,
            in_fours=not (self._dropout and self._keys % 4),
        )
        return getattr(generated(source, (own + _STAGES * staged) * _BOX_BYTES + _SPARE_BYTES), name)

    def _call(self, name: str, given: dict[str, View], outputs: dict[str, View], rows: int, work: int) -> Call:
        """Its blocks share out so many `rows` of each head. It takes `work` operations for each term of a score."""
        inputs = self._inputs | given
        names = [*inputs, *outputs]

        def prepare(views: tuple[View, ...]) -> Launcher:
            kernel = self._kernel(name, name == "own_attention_gq" and "second_result" in outputs)
            placed = dict(zip(names, views))
            launch = functools.partial(kernel, self._matrices * blocks(rows, BOX), _THREADS)
            return Launcher(lambda *addresses: launch(self._argument(placed, dict(zip(names, addresses)))), 0, kernel)

        return Call(
            name,
            prepare,
            tuple(inputs.values()),
            tuple(outputs.values()),
            any_rows=tuple([i for i, each in enumerate(names) if each in _MAPPED]),
            operations=work * self._matrices * self._queries * self._keys * max(self._sizes),
            is_repeatable=True,
        )

    def _argument(self, views: dict[str, View], addresses: dict[str, int]) -> bytes:
        def mapped(name: str) -> bytes:
            return hopper.tensor_map(addresses[name], views[name].shape[::-1], views[name].strides[2::-1])

        sizes = self._matrices, self._heads, self._heads // self._key_heads, self._queries, self._keys
        sizes += (*(self._bias.shape[1::-1] if self._bias else (1, 1)), self._lead or 0)  # type: ignore[assignment]
        threshold, factor = (self._dropout.threshold, self._dropout.factor) if self._dropout else (0, 1)
        pointers = [addresses.get(name, 0) for name in _POINTED_TO]
        numbers = threshold, self._scale, 1 / self._scale, factor, *(self._choice or Choice())
        rest = struct.pack("8Q8iI3f2i8x", *pointers, *sizes, *numbers)
        return b"".join([mapped(name) if name in views else bytes(128) for name in _MAPPED]) + rest


def _sum_of_groups(terms: View, total: View) -> Reduce:
    (samples, heads, *rest), group = total.shape, terms.shape[1] // total.shape[1]

    def grouped(x: View, steps: tuple[int, int]) -> View:
        strides = x.strides[0], *steps, *x.strides[2:]
        return view_of(x.buffer, x.offset, (samples, heads, group, *rest), strides, x.dtype)

    return Reduce(
        "sum", grouped(terms, (group * terms.strides[1], terms.strides[1])), grouped(total, (total.strides[1], 0))
    )
