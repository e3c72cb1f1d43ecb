import math

import numpy

from tests.records.kit import Bad, Case, InvalidType, Record, given, real

INSIDE = [[0, 0, 9, 11], [1.25, 2.5, 7.5, 6.75], [4, 5, 4, 5], [-0.75, 3.5, 8.25, 10.5], [6, 7, 2, 3]]
OVERHANGING = [[-6, -4, 4, 8], [5, 6, 17.5, 19], [20, 20, 30, 30]]


def boxes(rows):
    return given(rows, "float64", differentiable=False)


def images(count):
    return given(numpy.arange(count) % 2)


def indexed(rows):
    return boxes([[i % 2, x0, y0, x1, y1] for i, (y0, x0, y1, x1) in enumerate(rows)])


def cells(start, end, size, bins, extra=0):
    """For each bin, its samples as rows of weights over an axis, and what their sum is divided by."""
    start, length = round(start), max(round(end) - round(start) + extra, 1)
    for i in range(bins):
        touched = range(start + math.floor(i * length / bins), start + math.ceil((i + 1) * length / bins))
        rows = numpy.eye(size)[[cell for cell in touched if 0 <= cell < size]]
        yield rows, max(len(rows), 1)


def samples(start, end, size, bins, ratio):
    width = max(end - start, 1) / bins
    count = ratio or math.ceil(width)
    for i in range(bins):
        at = start + width * (i + (numpy.arange(count) + 0.5) / count)
        at = at[(at >= -1) & (at <= size)].clip(0, size - 1)
        yield (1 - abs(at[:, None] - numpy.arange(size))).clip(0), count


def reference(cut, mode, empty=-numpy.inf):
    def pooled(x, rois, roi_indices, outsize, spatial_scale, sampling_ratio=None):
        outsize, ratios = numpy.broadcast_to(outsize, 2), numpy.broadcast_to(numpy.array(sampling_ratio, object), 2)
        y = numpy.zeros((len(rois), x.shape[1], *outsize))
        for r, box in enumerate(rois * spatial_scale):
            rows, columns = (list(cut(box[a], box[a + 2], x.shape[2 + a], outsize[a], ratios[a])) for a in (0, 1))
            for i, j in numpy.ndindex(*outsize):
                grid = rows[i][0] @ x[int(roi_indices[r])] @ columns[j][0].T
                if mode == "max":
                    y[r, :, i, j] = grid.max((1, 2)) if grid.size else empty
                else:
                    y[r, :, i, j] = grid.sum((1, 2)) / (rows[i][1] * columns[j][1])
        return y

    return pooled


def roi_pooling(x, rois, outh, outw, spatial_scale):
    pooled = reference(lambda *axis: cells(*axis[:4], 1), "max", 0)
    return pooled(x, rois[:, [2, 1, 4, 3]], rois[:, 0], (outh, outw), spatial_scale)


ONE = real(2, 1, 4, 4), boxes([[0, 0, 2, 2]])
BAD = [
    Bad(IndexError, r"batch index 2 .*\[0, 2\)", *ONE, given([2]), 2, 1.0),
    Bad(IndexError, "batch index -1", *ONE, given([-1]), 2, 1.0),
    Bad(InvalidType, "an index for each region", *ONE, given([0, 1]), 2, 1.0),
    Bad(InvalidType, r"\(regions, 4\)", real(1, 1, 4, 4), boxes([[0, 0, 0, 2, 2]]), given([0]), 2, 1.0),
    Bad(TypeError, "outsize", *ONE, given([0]), 0, 1.0),
    Bad(TypeError, "spatial_scale", *ONE, given([0]), 2, -1.0),
]
BAD_RATIO = Bad(TypeError, "sampling_ratio", *ONE, given([0]), 2, 1.0, (2, 0))
INVERTED = "Chainer gives no gradient to a region whose second corner lies before its first"
FLOAT32_ONLY = "Chainer's takes only float32; tests/functions/pooling compares the two in that dtype"


def cases(regions):
    return [
        Case(real(2, 8, 9, 11), boxes(regions), images(len(regions)), (2, 4), 1.0),
        Case(real(2, 3, 9, 11), boxes(regions), images(len(regions)), 2, 0.5),
        Case(real(2, 3, 4, 4), boxes(numpy.zeros((0, 4))), images(0), 2, 1.0),
    ]


def aligned(mode, regions):
    ratios = Case(real(2, 3, 9, 11), boxes(regions), images(len(regions)), (4, 2), 1.0, (None, 2))
    every = [*cases(regions), ratios]
    return Record(
        f"roi_{mode}_align_2d", reference(samples, mode), every, [*BAD, BAD_RATIO], not_in_chainer=FLOAT32_ONLY
    )


RECORDS = [
    Record(
        "roi_pooling_2d",
        roi_pooling,
        [
            Case(real(2, 8, 9, 11), indexed(INSIDE[:-1] + OVERHANGING), 2, 4, 1.0),
            Case(real(2, 3, 9, 11), indexed(INSIDE + OVERHANGING), 4, 2, 0.5).unlike_chainer(INVERTED),
        ],
        [
            Bad(InvalidType, r"\(regions, 5\)", *ONE, 2, 2, 1.0),
            Bad(IndexError, "batch index 3", real(2, 1, 4, 4), boxes([[3, 0, 0, 2, 2]]), 2, 2, 1.0),
        ],
    ),
    Record("roi_max_pooling_2d", reference(lambda *axis: cells(*axis[:4]), "max"), cases(INSIDE), BAD),
    Record(
        "roi_average_pooling_2d", reference(lambda *axis: cells(*axis[:4]), "average"), cases(INSIDE + OVERHANGING), BAD
    ),
    aligned("max", INSIDE),
    aligned("average", INSIDE + OVERHANGING),
]
