"""The source of the GPU's pooling kernels, for any number of spatial axes.

Each is given in ElementwiseKernel's form, with backends/cuda/kernels/include/pooling.cuh as its preamble.
backends/cuda/ops/pooling.py turns small windows and strides into constants, and launches it.
"""

from dynchain.backends.cuda.ops.pooling import KernelSource
from dynchain.backends.cuda.runtime.memo import memoize


@memoize()
def _generated(kernel: type["_PoolingNDKernel"], definition: object, ndim: int) -> KernelSource:
    """`definition` is only part of the key, so that a patch of `_generate` neither gets nor leaves a stale source."""
    return kernel._generate(ndim)


class _Axes:
    """Writes a piece of code once for each axis, whose number takes the place of `#`."""

    def __init__(self, ndim: int) -> None:
        self._numbers = [str(axis) for axis in range(ndim)]

    def each(self, code: str, separator: str = "\n") -> str:
        return separator.join(code.replace("#", axis) for axis in self._numbers)

    def backwards(self, code: str) -> str:
        return "\n".join(code.replace("#", axis) for axis in reversed(self._numbers))

    def flat(self, index: str, size: str) -> str:
        """The place, in C order, of `index` in a box of `size`."""
        code = index.replace("#", "0")
        for axis in self._numbers[1:]:
            code = f"({code}) * {size} + {index}".replace("#", axis)
        return code

    def parameters(self) -> str:
        return "I outer, I inner, " + self.each("I in_#, I out_#, I ksize_#, I stride_#, I pad_#", ", ")

    def locate(self, index: str, size: str) -> str:
        """Code that splits the thread's number into its planes, and `index` in a box of `size`."""
        return f"""
            I rest = i;
            const I inner_group = take(rest, PACKED ? inner / LANES : inner);
            {self.backwards(f"const I {index} = take(rest, {size});")}
            const Planes input(rest, inner_group, outer, inner, {self.each("in_#", " * ")});
            const Planes output(rest, inner_group, outer, inner, {self.each("out_#", " * ")});"""


class _PoolingNDKernel:
    @classmethod
    def generate(cls, ndim: int) -> KernelSource:
        """`(in_params, out_params, operation, name)` of the kernel for `ndim` spatial axes, built once."""
        return _generated(cls, vars(cls).get("_generate"), ndim)

    @classmethod
    def _generate(cls, ndim: int) -> KernelSource:
        raise NotImplementedError


class PoolingNDKernelForward(_PoolingNDKernel):
    """A thread reduces one window of x to y, or picks from `values` at the window's winner."""

    @classmethod
    def _generate(cls, ndim: int) -> KernelSource:
        axes = _Axes(ndim)
        operation = f"""
            {axes.locate("window_#", "out_#")}
            {axes.each("const Span span_#(window_#, in_#, ksize_#, stride_#, pad_#);")}
            const I window = {axes.flat("window_#", "out_#")};
            constexpr bool SEARCHES = MODE == MAX || MODE == PICK_AT_MAX;
            const bool has_cells = {axes.each("(span_#.low < span_#.high)", " & ")};
            Lanes<A> result = {{}};
            Lanes<I> winner;
            EACH_LANE winner[lane] = has_cells ? {axes.flat("span_#.low", "ksize_#")} : 0;
            if constexpr (MODE == PICK_AT_WINNERS) {{
                const auto given = output.read(winners, window);
                EACH_LANE winner[lane] = given[lane];
            }} else if constexpr (SEARCHES) {{
                Search<LANES, I, UNROLLED> search(winner);
                {axes.each("UNROLL for (I cell_# = span_#.begin(); cell_# < span_#.end(); cell_#++)")} {{
                    const I position = {axes.flat("span_#.position(cell_#)", "in_#")};
                    search.offer(input.fetch(x, position), {axes.flat("span_#.nearest(cell_#)", "ksize_#")});
                }}
                const bool has_nan = search.finish();
                EACH_LANE result[lane] = has_cells ? search.maxima[lane] : -INF;
                if (has_cells) winner = search.winners;
                if (has_nan) {{
                    {axes.each("ROLLED for (I cell_# = span_#.high - 1; cell_# >= span_#.low; cell_#--)")} {{
                        const auto value = input.read(x, {axes.flat("span_#.position(cell_#)", "in_#")});
                        EACH_LANE if (value[lane] != value[lane]) winner[lane] = {axes.flat("cell_#", "ksize_#")};
                    }}
                }}
            }} else {{
                {axes.each("UNROLL for (I cell_# = span_#.begin(); cell_# < span_#.end(); cell_#++)")} {{
                    const bool is_real = {axes.each("span_#.has(cell_#)", " & ")};
                    const auto value = input.read(x, {axes.flat("span_#.position(cell_#)", "in_#")});
                    EACH_LANE result[lane] += choose<A>(is_real, value[lane], 0);
                }}
            }}
            if constexpr (MODE == MAX) {{
                if (winners) output.write(winners, window, winner);
            }} else if constexpr (MODE == PICK_AT_WINNERS || MODE == PICK_AT_MAX) {{
                EACH_LANE {{
                    {axes.backwards("const I cell_# = take(winner[lane], ksize_#);")}
                    const bool is_real = {axes.each("span_#.has(cell_#)", " & ")};
                    const I position = {axes.flat("span_#.position(cell_#)", "in_#")};
                    result[lane] = is_real ? A(values[input.at(position, lane)]) : A(0);
                }}
            }} else {{
                EACH_LANE result[lane] /= {axes.each("span_#.divisor()", " * ")};
            }}
            output.write(y, window, result);"""
        in_params = f"raw T x, raw T values, {axes.parameters()}"
        return in_params, "raw T y, raw J winners", operation, f"pooling_{ndim}d_forward"


class PoolingNDKernelBackward(_PoolingNDKernel):
    """A thread gathers the gradient of a few input cells from the windows that cover them, so nothing is atomic."""

    @classmethod
    def _generate(cls, ndim: int) -> KernelSource:
        axes = _Axes(ndim)
        operation = f"""
            {axes.locate("tile_number_#", "tiles_#")}
            {axes.each("UNROLL for (I in_tile_# = 0; in_tile_# < tile_#; in_tile_#++)")} {{
                {axes.each("const Cover cover_#(tile_number_#, in_tile_#, tile_#, out_#, ksize_#, stride_#, pad_#);")}
                Lanes<A> total = {{}};
                {axes.each("UNROLL for (I back_# = cover_#.begin(); back_# < cover_#.end(); back_#++)")} {{
                    const bool exists = {axes.each("cover_#.has(back_#)", " & ")};
                    const I window = {axes.flat("cover_#.window(back_#)", "out_#")};
                    const auto gradient = output.read(gy, window);
                    if constexpr (MODE == MAX) {{
                        const auto winner = output.fetch(winners, window);
                        const I cell = exists ? {axes.flat("cover_#.cell(back_#)", "ksize_#")} : -1;
                        EACH_LANE add_if_equal<A>(total[lane], gradient[lane], mismatch(winner, lane, cell), 0);
                    }} else {{
                        {axes.each("const Span span_#(cover_#.window(back_#), in_#, ksize_#, stride_#, pad_#);")}
                        const A share = 1 / ({axes.each("span_#.divisor()", " * ")});
                        EACH_LANE total[lane] += choose<A>(exists, gradient[lane] * share, 0);
                    }}
                }}
                if ({axes.each("(0 <= cover_#.position) & (cover_#.position < in_#)", " & ")})
                    input.write(gx, {axes.flat("cover_#.position", "in_#")}, total);
            }}"""
        in_params = f"raw T gy, raw J winners, {axes.parameters()}, {axes.each('I tile_#, I tiles_#', ', ')}"
        return in_params, "raw T gx", operation, f"pooling_{ndim}d_backward"
