import numpy
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynchain import dataset, datasets, iterators, serializers

WRAPPERS = {
    "tuple": lambda data: [x for (x,) in datasets.TupleDataset(data)],
    "dict": lambda data: [datasets.DictDataset(x=data)[i]["x"] for i in range(4)],
    "concatenated": lambda data: datasets.ConcatenatedDataset(data)[:],
    "transform": lambda data: datasets.TransformDataset(data, lambda x: x)[:],
    "split": lambda data: datasets.split_dataset(data, 4)[0][:],
    "order": lambda data: datasets.SubDataset(numpy.asarray(data), 0, 4, pandas.Series(range(4), data.index))[:],
    "table": lambda data: list(dataset.tabular.from_data(("x", data))),
    "iterator": lambda data: next(iterators.SerialIterator(data, 4, shuffle=False)),
    "batch": dataset.concat_examples,
}


@pytest.mark.parametrize("index", [[2, 0, 3, 1], [5, 5, 7, 9]])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_pandas_rows_are_taken_by_position(wrapper, index):
    frame = pandas.DataFrame({0: [10, 11, 12, 13], "t": [0, 1, 2, 3]}, index)
    numpy.testing.assert_array_equal(WRAPPERS[wrapper](frame["t"]), [0, 1, 2, 3])
    numpy.testing.assert_array_equal(WRAPPERS[wrapper](frame), [[10, 0], [11, 1], [12, 2], [13, 3]])


def test_a_shuffled_frames_examples_keep_their_labels():
    frame = pandas.DataFrame({"x": range(5), "t": range(5)}).sample(frac=1, random_state=0)
    data = datasets.TupleDataset(frame["x"].to_numpy(), frame["t"])
    assert [data[i] for i in range(5)] == [(x, x) for x in frame["x"]]


@given(st.lists(st.lists(st.integers(), max_size=3), max_size=40))
def test_concatenation(parts):
    assert datasets.ConcatenatedDataset(*parts)[:] == [x for part in parts for x in part]


def test_an_example_costs_the_same_among_many_parts():
    class Part(list):
        measured = 0

        def __len__(self):
            Part.measured += 1
            return super().__len__()

    joined = datasets.ConcatenatedDataset(*(Part([i]) for i in range(300)))
    assert [x for (x,) in iterators.SerialIterator(joined, 1, False, False)] == list(range(300))
    assert Part.measured < 5 * 300


def test_parts_that_grow():
    part = [1]
    few, many = (datasets.ConcatenatedDataset(*[part] * count) for count in (2, 20))
    part.append(2)
    assert few[:] == [1, 2, 1, 2]
    with pytest.raises(RuntimeError, match="changed its length"):
        many[0]


class Wrapper(dataset.DatasetMixin):
    def __init__(self, base):
        self.base = base

    def __len__(self):
        return len(self.base)

    def get_example(self, i):
        return self.base[i]


def saved(train):
    return serializers.NpzDeserializer(serializers.serialize(iterators.SerialIterator(Wrapper(train), 4)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "split",
    [
        lambda data: datasets.split_dataset_random(data, 30),
        lambda data: datasets.split_dataset_n_random(data, 2),
        lambda data: datasets.get_cross_validation_datasets_random(data, 4)[1],
    ],
)
def test_a_resumed_run_gets_its_unseeded_split_back(split):
    first, resumed, other = (split(range(40)) for _ in range(3))
    saved(first[0]).load(iterators.SerialIterator(Wrapper(resumed[0]), 4))
    assert [part[:] for part in resumed] == [part[:] for part in first] != [part[:] for part in other]


def test_a_split_that_has_been_read_is_refused_with_the_seed_that_repeats_it():
    first, resumed = (datasets.split_dataset_random(range(40), 30) for _ in range(2))
    kept = resumed[1][:]
    with pytest.raises(ValueError, match="split differently") as caught:
        saved(first[0]).load(iterators.SerialIterator(Wrapper(resumed[0]), 4))
    assert resumed[1][:] == kept
    again = datasets.split_dataset_random(range(40), 30, int(str(caught.value).partition("seed=")[2].split()[0]))
    saved(first[0]).load(iterators.SerialIterator(Wrapper(again[0]), 4))
    assert again[1][:] == first[1][:]


def test_splits_made_in_other_ways_are_noticed():
    def iterator(make):
        return iterators.SerialIterator(make(numpy.random.permutation(40)), 4)

    def resume(make):
        serializers.NpzDeserializer(serializers.serialize(iterator(make))).load(iterator(make))

    with pytest.raises(ValueError, match="split differently"):
        resume(lambda order: datasets.split_dataset(range(40), 30, order)[0])
    for make in (lambda order: datasets.TupleDataset(order[:30] / 3), lambda order: [(x, 1) for x in order[:30]]):
        with pytest.warns(UserWarning, match="not that of the saved run"):
            resume(make)


@pytest.mark.parametrize("kind", [list, numpy.array, pandas.Series])
def test_booleans_are_a_mask_and_never_the_indices_0_and_1(kind):
    data, mask = datasets.SubDataset("abcd", 0, 4), kind([False, False, True, True])
    assert data[mask] == ["c", "d"] and data[[]] == []
    with pytest.raises(IndexError, match="3 booleans"):
        data[mask[:3]]
    with pytest.raises(TypeError, match="booleans"):
        datasets.split_dataset(data, 2, mask)
