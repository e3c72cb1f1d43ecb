"""Instructions for an attention that the compiler has found in a program, on the kernels of `attention.cuh`.

Unlike cuDNN's, they drop the weights that an eager call would, and leave out the tiles that a bias hides.
"""

import functools
import math
import struct
from typing import Any

import numpy

from dynchain.backends.array_ops import COPY, multiply
from dynchain.backends.cuda.runtime import hopper
from dynchain.backends.cuda.runtime.hopper import BOX
from dynchain.backends.cuda.runtime.kernel import blocks, c_type, generated
from dynchain.backends.formulas import formula
from dynchain.backends.ir.program import Call, Instruction, Launcher, Map, Reduce
from dynchain.backends.ir.scalar import where
from dynchain.backends.ir.views import POSITIONS, View, view_of
from dynchain.backends.layout import dense_view
from dynchain.backends.specs.spelled_out import Dropout
from dynchain.utils._dtypes import float32

_THREADS, _STAGES, _LARGEST_HEAD = 128, 2, 128
_BOX_BYTES, _BARRIERS_AND_ALIGNMENT = 2 * BOX * BOX, 1056
_MAPPED = "q", "k", "v", "bias", "gy", "first_result", "second_result"
_POINTED_TO = "log_totals", "kept", "dots", "after", "from_the_end", "seed", "counter"
_HIDDEN = -5e4
_HEADS_INSIDE = 0, 2, 1, 3
"""Merging the heads afterwards is then a reshape and no copy."""
_HEADER = """using H = {type};
constexpr int STEPS = {steps[0]}, VALUE_STEPS = {steps[1]};
constexpr int FORWARD_BLOCKS = {blocks[0]}, QUERY_BLOCKS = {blocks[1]}, KEY_BLOCKS = {blocks[2]};
constexpr bool HAS_BIAS = {has_bias:d}, DROPS = {drops:d}, IN_FOURS = {in_fours:d};
#include "attention.cuh"
"""
BLOCKS = {2: (4, 4, 3), 3: (2, 2, 2), 4: (2, 2, 2)}


@formula
def _reach(bias: Any, position: Any, count: Any) -> Any:
    is_hidden = bias < _HIDDEN
    return where(is_hidden, 0, position + 1), where(is_hidden, 0, count - position)


class OwnAttention:
    """The views have four axes, and but for the bias aligned rows. That is at least -60,000, and 0 at most."""

    def __init__(self, q: View, k: View, v: View, bias: View | None, scale: float, dropout: Dropout | None) -> None:
        (*self._lead, self._queries, _), self._keys = q.shape, k.shape[2]
        self._sizes, self._bias, self._scale, self._dropout = (q.shape[3], v.shape[3]), bias, scale, dropout
        self._inputs = {"q": q, "k": k, "v": v} | ({"bias": bias} if bias else {})
        self._y = dense_view((*q.shape[:3], v.shape[3]), q.dtype, _HEADS_INSIDE)
        rows = math.prod(self._lead) * blocks(self._queries, BOX) * BOX
        self._saved = {"log_totals": dense_view((rows,), float32)}
        if dropout:
            self._saved["kept"] = dense_view((rows * 2 * blocks(self._keys, BOX),), numpy.dtype("uint32"))

    def declines(self, is_training: bool) -> str | None:
        if not hopper.is_present():
            return "dynchain's kernel is for Hopper"
        if any(size % 8 or size > _LARGEST_HEAD for size in self._sizes):
            return f"dynchain's kernel takes head sizes that are multiples of 8, up to {_LARGEST_HEAD}"
        return "there are too many queries or keys" if max(self._queries, self._keys) >= 1 << 24 else None

    def forward(self, instructions: list[Instruction]) -> View:
        if (bias := self._bias) and not bias.has_aligned_rows:
            wider = dense_view((*bias.shape[:3], blocks(self._keys, 8) * 8), bias.dtype)
            self._inputs["bias"] = wider.narrowed(3, 0, self._keys)
            instructions.append(Map(COPY, (bias,), (self._inputs["bias"],)))
        self._of_queries = self._visible(3, instructions)
        key = {"seed": self._dropout.seed, "counter": self._dropout.counter} if self._dropout else {}
        outputs = {"first_result": self._y} | self._saved
        instructions.append(self._call("own_attention", self._of_queries | key, outputs, self._queries, 4))
        return self._y

    def backward(self, gy: View, instructions: list[Instruction]) -> tuple[View, ...]:
        """The gradients of q, k and v."""
        terms, dots = dense_view(gy.shape, float32, _HEADS_INSIDE), dense_view((*gy.shape[:3], 1), float32)
        instructions += Map(multiply, (gy, self._y), (terms,)), Reduce("sum", terms, dots._replace(shape=gy.shape))
        gq, gk, gv = (dense_view(self._inputs[name].shape, gy.dtype, _HEADS_INSIDE) for name in "qkv")
        given, of_keys = self._saved | {"gy": gy, "dots": dots}, self._visible(2, instructions)
        instructions += (
            self._call("own_attention_gq", given | self._of_queries, {"first_result": gq}, self._queries, 6),
            self._call(
                "own_attention_gk_gv", given | of_keys, {"first_result": gk, "second_result": gv}, self._keys, 8
            ),
        )
        return gq, gk, gv

    def _visible(self, axis: int, instructions: list[Instruction]) -> dict[str, View]:
        """Where each of the bias's lines along `axis` stops showing anything, counted from either end."""
        if (bias := self._bias) is None:
            return {}
        positions = view_of(POSITIONS, 0, bias.shape, tuple([int(i == axis) for i in range(4)]), numpy.dtype("int32"))
        counts = dense_view(bias.shape, float32), dense_view(bias.shape, float32)
        instructions.append(Map(_reach, (bias, positions, bias.shape[axis]), counts))
        ends = [dense_view(tuple([1 if i == axis else n for i, n in enumerate(bias.shape)]), float32) for _ in counts]
        instructions += [Reduce("max", count, end._replace(shape=bias.shape)) for count, end in zip(counts, ends)]
        return dict(zip(("after", "from_the_end"), ends))

    def _kernel(self, name: str) -> Any:
        key_boxes, value_boxes = (blocks(size, BOX) for size in self._sizes)
        boxes = (
            key_boxes + value_boxes * (name != "own_attention") + _STAGES * (key_boxes + value_boxes + bool(self._bias))
        )
        source = _HEADER.format(
            type=c_type(self._y.dtype),
            steps=[blocks(size, 16) for size in self._sizes],
            blocks=BLOCKS[key_boxes + value_boxes],
            has_bias=bool(self._bias),
            drops=bool(self._dropout),
            in_fours=not (self._dropout and self._keys % 4),
        )
        return getattr(generated(source, boxes * _BOX_BYTES + _BARRIERS_AND_ALIGNMENT), name)

    def _call(self, name: str, given: dict[str, View], outputs: dict[str, View], rows: int, work: int) -> Call:
        """Its blocks share out so many `rows` of each head. It takes `work` operations for each term of a score."""
        inputs, count = self._inputs | given, math.prod(self._lead)
        names = [*inputs, *outputs]

        def prepare(views: tuple[View, ...]) -> Launcher:
            kernel, placed = self._kernel(name), dict(zip(names, views))
            launch = functools.partial(kernel, count * blocks(rows, BOX), _THREADS)
            return Launcher(lambda *addresses: launch(self._argument(placed, dict(zip(names, addresses)))), 0, kernel)

        return Call(
            name,
            prepare,
            tuple(inputs.values()),
            tuple(outputs.values()),
            any_rows=tuple([i for i, each in enumerate(names) if each in _MAPPED]),
            operations=work * count * self._queries * self._keys * max(self._sizes),
            is_repeatable=True,
        )

    def _argument(self, views: dict[str, View], addresses: dict[str, int]) -> bytes:
        def mapped(name: str) -> bytes:
            view = views[name]
            return hopper.tensor_map(addresses[name], view.shape[::-1], view.strides[2::-1])

        samples, heads = self._bias.shape[:2] if self._bias else (1, 1)
        threshold, factor = (self._dropout.threshold, self._dropout.factor) if self._dropout else (0, 1)
        numbers = self._lead[1], self._queries, self._keys, heads, samples, threshold, self._scale, factor
        rest = struct.pack("7Q5iI2f40x", *[addresses.get(name, 0) for name in _POINTED_TO], *numbers)
        return b"".join([mapped(name) if name in views else bytes(128) for name in _MAPPED]) + rest
