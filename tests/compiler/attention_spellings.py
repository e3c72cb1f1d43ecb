"""Ways to write attention out, each a function of q, k, v and some masks; and what the compiler should make of each."""

import numpy

import dynchain
import dynchain.functions as F
from dynchain.backends import array_ops

BATCH, HEADS, LENGTH, SIZE = 2, 3, 16, 8


def scores(q, k):
    return F.matmul(q, k, transb=True)


def constant(like, value):
    return array_ops.full(like.array, (), value, like.dtype)


def plain(q, k, v, masks):
    return F.matmul(F.softmax(scores(q, k) / SIZE**0.5, -1), v)


def scaled_first(q, k, v, masks):
    return F.softmax((q * 0.25) @ F.swapaxes(k, 2, 3), 3) @ v


def stacked(q, k, v, masks):
    q, k, v = (x.reshape(-1, LENGTH, SIZE) for x in (q, k, v))
    return F.matmul(F.softmax(F.cast(scores(q, k), "f") * 0.3 - masks["distance"], 2), v)


def padded(q, k, v, masks):
    return F.matmul(F.softmax(scores(q, k) * 0.3 + masks["padding"], -1), v)


def chosen(q, k, v, masks):
    return F.matmul(F.softmax(F.where(masks["visible"], scores(q, k) * 0.3, constant(q, -3e4)), -1), v)


def with_a_trained_bias(q, k, v, masks):
    return F.matmul(F.softmax(scores(q, k) * 0.3 + F.tile(q[0], 2) + masks["padding"], -1), v)


def with_two_trained_biases(q, k, v, masks):
    s = (scores(q, k) - F.cast(F.tile(k[0, 0], 2), "f")) * 0.3 + v[:, :1, None, :, 0]
    return F.matmul(F.dropout(by_hand(s), 0.25), v)


def trained_and_chosen(q, k, v, masks):
    s = F.where(masks["causal"], scores(q, k) * 0.3 + F.tile(q[0], 2), constant(q, -numpy.inf))
    return F.matmul(F.softmax(s, -1), v)


def biased_as_low_as_its_mask(q, k, v, masks):
    s = F.where(masks["causal"], F.cast(scores(q, k), "f"), F.cast(constant(q, -3e4), "f"))
    return F.matmul(F.softmax(s - 29952 * F.cast(masks["causal"], "f"), -1), v)


def in_windows(q, k, v, masks):
    """As Swin has it: a trained bias for each head, and a mask for each window of a sample."""
    bias = q[0, :, :8]
    q, k, v = (F.swapaxes(x.reshape(BATCH, HEADS, 2, 8, SIZE), 1, 2).reshape(-1, HEADS, 8, SIZE) for x in (q, k, v))
    s = (scores(q * 0.3, k) + bias).reshape(BATCH, 2, HEADS, 8, 8) - 4 * masks["distance"][:8].reshape(2, 1, 8, 8)
    return F.matmul(F.softmax(s.reshape(-1, HEADS, 8, 8), -1), v)


def chosen_in_groups(q, k, v, masks):
    s = scores(q, k).reshape(BATCH, HEADS, 1, LENGTH, LENGTH) * 0.3
    shown = F.stack([masks["visible"], masks["visible"].T, masks["visible"]]).array[:, None]
    return F.matmul(F.softmax(F.where(shown, s, constant(q, -3e4)), -1)[:, :, 0], v)


def with_a_scale_that_is_data(q, k, v, masks):
    divisor = -1 - masks["distance"][1, :1]
    s = scores(q, k) * masks["distance"][0, :1] / divisor
    return F.matmul(F.softmax(s + masks["padding"], -1), v)


def with_a_trained_scale(q, k, v, masks):
    return F.matmul(F.softmax(scores(q, k) * F.cast(F.mean(v), "f") + masks["padding"], -1), v)


def widened(q, k, v, masks, weigh=lambda k: k * -0.5, dtype="bfloat16"):
    with dynchain.using_config("autocast", None):
        s = scores(F.cast(q, "f") * -3, weigh(F.cast(k, "f"))) * 0.2
        return F.cast(F.matmul(F.softmax(s, -1), F.cast(v, "f")), dtype)


def widened_from_float16(q, k, v, masks):
    return widened(*[F.cast(x, "e") for x in (q, k, v)], masks, dtype="e")


def with_a_bias_that_the_scores_offset(q, k, v, masks):
    with dynchain.using_config("autocast", None):
        q, k, v = (F.cast(x, "f") for x in (q, k, v))
        s = 8 * scores(q, k) - F.sum(4 * k * k, 3).array[:, :, None]
        return F.cast(F.matmul(F.softmax(s, -1), v), "bfloat16")


def with_a_mask_that_changes(q, k, v, masks):
    s = F.where(array_ops.copy_into(masks["spare"], masks["causal"]), scores(q, k) * 0.3, constant(q, -3e4))
    array_ops.copy_into(masks["spare"], masks["visible"])
    return F.matmul(F.softmax(s, -1), v)


def with_a_rounded_scale(q, k, v, masks):
    return F.matmul(F.softmax(scores(q, k) * F.cast(F.cast(constant(q, 1.7), "i"), q.dtype), -1), v)


def built_in_with_a_trained_float32_mask(q, k, v, masks):
    return F.scaled_dot_product_attention(q, k, v, F.cast(F.tile(q[0], 2), "f") * 0.3)


def with_keys_in_float32(q, k, v, masks):
    return widened(q, k, v, masks, F.tanh)


def with_a_result_in_float32(q, k, v, masks):
    return widened(q, k, v, masks, dtype="f")


def built_in_with_a_trained_mask(q, k, v, masks):
    return F.scaled_dot_product_attention(q, k, v, F.tile(q[0], 2), 0.25, causal=True)


def with_constant_values(q, k, v, masks):
    return plain(q, k, v.array, masks)


def with_reversed_keys(q, k, v, masks):
    return plain(q, F.flip(k * 0.5, 2), (v * 0.5)[:, :, ::-1], masks)


def nearly_hard(q, k, v, masks):
    return F.matmul(F.softmax(F.cast(scores(q, k), "f") / 1e-6, -1), v)


def uniform(q, k, v, masks):
    return F.matmul(F.softmax(scores(q, k) * 1e-25 * 1e-25, -1), v)


def weights_are_used(q, k, v, masks):
    weights = F.softmax(scores(q, k), -1)
    return F.matmul(weights, v) + weights[..., :SIZE]


def along_the_queries(q, k, v, masks):
    return F.matmul(F.softmax(scores(q, k), 2), v)


def capped(q, k, v, masks):
    return F.matmul(F.softmax(F.tanh(scores(q, k)), -1), v)


def mildly_masked(q, k, v, masks):
    return F.matmul(F.softmax(F.where(masks["visible"], scores(q, k), constant(q, -2)), -1), v)


def masked_before_the_scale(q, k, v, masks):
    return F.softmax(F.where(masks["visible"], scores(q, k), -1e20) / 4, -1) @ v


def biased_and_chosen(q, k, v, masks):
    return F.softmax(F.where(masks["visible"], scores(q, k) * 0.3 + F.tile(q[0], 2), -1e9), -1) @ v


def shown(masks):
    return F.cast(masks["visible"], "f")


def gated(q, k, v, masks, bias=lambda m: -1e9 * (1 - m)):
    return F.softmax(scores(q, k) * 0.3 * (m := shown(masks)) + bias(m), -1) @ v


def gated_by_fractions(q, k, v, masks):
    """A row's largest is 0, 0.5, 1 or 2. With so small a constant, eager scores keep their digits."""
    m = F.floor(masks["distance"] * 3) / 2 * shown(masks) * F.floor(masks["distance"][:, :1] * 3)
    return F.softmax(F.cast(scores(q, k), "f") * 0.3 * m - 1e4 * (1 - m), -1) @ v


def gated_mildly(q, k, v, masks):
    return gated(q, k, v, masks, bias=lambda m: -2 * (1 - m))


def gated_by_another_mask(q, k, v, masks):
    return gated(q, k, v, masks, bias=lambda m: -1e9 * (1 - m.T))


def zeroed(name, fill, zero):
    def attend(q, k, v, masks):
        return zero(F.softmax(F.where(masks["visible"], scores(q, k) * 0.3, fill), -1), masks) @ v

    attend.__name__ = name
    return attend


ZEROED = [
    zeroed("zeroed_by_a_product", -1e9, lambda p, masks: p * masks["visible"]),
    zeroed("zeroed_by_where", -numpy.inf, lambda p, masks: F.where(masks["visible"], p, 0)),
    zeroed("zeroed_if_nan", -numpy.inf, lambda p, masks: F.where(F.isnan(p), 0, p)),
]


def channels_first(q, k, v, masks):
    q, k, v = (F.swapaxes(x, 2, 3).reshape(-1, SIZE, LENGTH) for x in (q, k, v))
    return F.matmul(v, F.softmax(F.matmul(q, k, transa=True) * 0.3, 2), transb=True)


def keys_first(q, k, v, masks, drop=lambda p: p):
    s = F.where(masks["visible"].T, scores(k, q) * 0.3 + F.tile(q[0], 2), -1e9)
    return F.swapaxes(drop(F.softmax(s, 2)), 2, 3) @ v


def keys_first_with_dropout(q, k, v, masks):
    return keys_first(q, k, v, masks, lambda p: F.dropout(p, 0.25))


def heads_last(q, k, v, masks):
    q, k, v = (F.swapaxes(x, 1, 2) for x in (q, k[:, :, :8], v[:, :, :8]))
    s = F.einsum("bihd,bjhd->bijh", q, k) * 0.3 + masks["distance"][:, :8, None]
    return F.einsum("bijh,bjhd->bihd", F.softmax(s, 2), v)


def one_head(q, k, v, masks):
    return plain(q[0, 1], k[1, 0], v[1, 2], masks)


def one_head_with_many_keys(q, k, v, masks):
    return plain(q[0, 0], *[F.tile(x.reshape(-1, SIZE), (6, 1)) for x in (k, v)], masks)


def divided_late(q, k, v, masks):
    powers = F.exp((s := scores(q, k) * 0.3) - F.max(s, -1, keepdims=True).array)
    return powers @ v / F.sum(powers, -1, keepdims=True)


def with_a_sink(q, k, v, masks):
    return F.softmax(F.concat([scores(q, k) * 0.3, q], 3), -1)[..., :LENGTH] @ v


class Reversed(dynchain.FunctionNode):
    def forward(self, inputs):
        return inputs

    def backward(self, indexes, gradients):
        return [gradients[0] * -1]


class Decaying(Reversed):
    def forward(self, inputs):
        self.retain_inputs((0,))
        return inputs

    def backward(self, indexes, gradients):
        return [gradients[0] + 1e-7 * self.get_retained_inputs()[0]]


def gradient_has_a_small_term(q, k, v, masks):
    return F.matmul(Decaying().apply([F.softmax(scores(q, k), -1)])[0], v)


class DropsGradients(Reversed):
    def backward(self, indexes, gradients):
        return [F.dropout(gradients[0])]


def only_the_gradient_is_dropped(q, k, v, masks):
    return F.matmul(DropsGradients().apply([F.softmax(scores(q, k), -1)])[0], v)


def with_a_long_history(q, k, v, masks):
    bias = F.mean(k.array, 3)[:, :, None]
    for _ in range(120):
        bias = -bias
    return F.matmul(F.softmax(scores(q, k) + bias, -1), v)


def gradient_is_reversed(q, k, v, masks):
    return F.matmul(F.softmax(F.cast(Reversed().apply([scores(q, k)])[0], "f"), -1), v)


def by_hand(s, peak=lambda s: F.max(s, -1, keepdims=True), total=lambda e: F.sum(e, -1, keepdims=True)):
    powers = F.exp(s - peak(s))
    return powers / total(powers)


def with_weights(name, weigh):
    def attend(q, k, v, masks):
        return F.matmul(weigh(F.cast(scores(q, k), "f") * 0.3 + masks["padding"]), v)

    attend.__name__ = name
    return attend


SOFTMAXES = {
    "by_hand": by_hand,
    "constant_peak": lambda s: by_hand(s, peak=lambda s: F.max(s, -1, keepdims=True).array),
    "broadcast_total": lambda s: by_hand(s, total=lambda e: F.broadcast_to(F.sum(e, 3)[..., None] + 1e-9, e.shape)),
    "from_the_mean": lambda s: by_hand(s, total=lambda e: F.mean(e, -1, keepdims=True) * LENGTH),
    "flattened": lambda s: by_hand(s.reshape(-1, LENGTH)).reshape(s.shape),
    "from_log_softmax": lambda s: F.exp(F.log_softmax(s, -1)),
    "from_logsumexp": lambda s: F.exp(s - F.logsumexp(s, 3)[..., None]),
    "shifted_twice": lambda s: F.softmax(s - F.max(s, -1, keepdims=True), -1),
}
NEARLY = {
    "plus_one": lambda s: by_hand(s, total=lambda e: F.sum(e, -1, keepdims=True) + 1),
    "far_sink": lambda s: by_hand(
        s, total=lambda e: F.sum(e, -1, keepdims=True) + F.exp(-1000 - F.max(s, -1, keepdims=True))
    ),
    "constant_total": lambda s: by_hand(s, total=lambda e: F.sum(e, -1, keepdims=True).array),
    "another_rows_total": lambda s: by_hand(s, total=lambda e: F.sum(e, -1)[:, :, None]),
    "total_of_the_queries": lambda s: by_hand(s, total=lambda e: F.sum(e, 2, keepdims=True) + 1e-9),
    "clipped": lambda s: F.clip(by_hand(s), -1, 2),
    "squared": lambda s: by_hand(s) * by_hand(s),
    "dropped_with_a_seed": lambda s: F.dropout(F.softmax(s, -1), 0.25, seed=1),
    "dropped_twice": lambda s: F.dropout(F.dropout(F.softmax(s, -1), 0.25), 0.25),
    "dropped_before_the_total": lambda s: (e := F.dropout(F.softmax(s, -1), 0.25)) / F.sum(e, -1, keepdims=True),
    "dropped_transposed": lambda s: F.swapaxes(
        F.dropout(F.swapaxes(F.softmax(s, -1), 2, 3).reshape(-1)).reshape(s.shape), 2, 3
    ),
}
DROPPED = {
    "dropped_out": lambda s: F.dropout(F.softmax(s, -1), 0.25),
    "dropped_flat": lambda s: F.dropout(by_hand(s).reshape(-1), 0.5).reshape(s.shape),
    "dropped_powers": lambda s: F.dropout(e := F.exp(s - F.max(s, -1, keepdims=True))) / F.sum(e, -1, keepdims=True),
}
FUSED = [
    plain,
    scaled_first,
    stacked,
    padded,
    chosen,
    with_a_trained_bias,
    trained_and_chosen,
    in_windows,
    widened,
    with_a_rounded_scale,
    built_in_with_a_trained_float32_mask,
    built_in_with_a_trained_mask,
    chosen_in_groups,
    with_a_scale_that_is_data,
    with_constant_values,
    with_reversed_keys,
    with_a_long_history,
    mildly_masked,
    masked_before_the_scale,
    biased_and_chosen,
    biased_as_low_as_its_mask,
    gated,
    gated_by_fractions,
    *ZEROED,
    channels_first,
    keys_first,
    heads_last,
    one_head,
    *map(with_weights, *zip(*SOFTMAXES.items())),
]
WITH_DROPOUT = [*map(with_weights, *zip(*DROPPED.items())), with_two_trained_biases]
REASONS = {
    weights_are_used: "needed for something else",
    with_a_trained_scale: "needed for something else",
    with_keys_in_float32: "not in half precision",
    with_a_result_in_float32: "not in half precision",
    widened_from_float16: "not in half precision",
    with_a_bias_that_the_scores_offset: "bias are in float32",
    with_a_mask_that_changes: "more than scaled",
    along_the_queries: "more than a softmax along the keys",
    nearly_hard: "scale is too",
    uniform: "scale is too",
    capped: "more than scaled",
    gradient_is_reversed: "gradient is not the usual one",
    only_the_gradient_is_dropped: "gradient is not the usual one",
    gradient_has_a_small_term: "gradient is not the usual one",
    **{
        with_weights(name, weigh): "not the usual one" if name == "constant_total" else "more than a softmax"
        for name, weigh in NEARLY.items()
    },
}


NOT_ON_CUDNN = {
    WITH_DROPOUT[0]: "other weights than an eager call, and this is another card",
    chosen: "would not hide NaN",
    with_a_trained_bias: "needed for something else",
}


ON_CUDNN = [plain, scaled_first, with_constant_values, with_reversed_keys, stacked, padded]
ON_CUDNN += [gated, channels_first, heads_last, one_head]


def with_no_maximum(q, k, v, masks):
    return by_hand(scores(q, k), peak=lambda s: 0) @ v


def classifier(q, k, v, masks):
    return F.log_softmax(scores(q[0, 0], k[0, 0]))


LEFT_AS_THEY_ARE = {
    gated_mildly: "an array multiplies its scores",
    gated_by_another_mask: "an array multiplies its scores",
    zeroed("zeroed_by_another_mask", -1e9, lambda p, masks: p * masks["visible"].T): "more than a softmax",
    zeroed("zeroed_after_a_mild_mask", -2, lambda p, masks: p * masks["visible"]): "may count in the sum",
    keys_first_with_dropout: "whose rows are queries",
    one_head_with_many_keys: "lengths too unequal",
    divided_late: "not divided by their sum",
    with_a_sink: "sliced or concatenated",
    with_no_maximum: "subtracts no maximum",
    classifier: None,
}
