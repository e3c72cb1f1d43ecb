"""The many ways in which a step can reach a value. A change must be seen through each."""

import abc
import collections
import contextlib
import dataclasses
import functools
import operator
import sys
import types
import warnings
from unittest import mock

import numpy
import pytest

import dynchain
import dynchain.links as L
from dynchain import optimizers
from dynchain.compiler import CompileWarning
from dynchain.compiler.guards import walk
from tests.compiler.running import replays


def through_a_descriptor(decorator, call):
    value = 1.0

    def change(new):
        nonlocal value
        value = new

    owner = type("Owner", (), {"scale": decorator(lambda *_: value)})()
    return lambda: call(owner.scale), change


def through_a_special_method():
    cell = [1.0]
    owner = type("Owner", (), {"__getitem__": lambda self, i: cell[i]})()
    return lambda: owner[0], functools.partial(cell.__setitem__, 0)


def through_an_attribute(owner):
    owner.scale = 1.0
    return lambda: owner.scale, functools.partial(setattr, owner, "scale")


def through_an_item(owner):
    owner["scale"] = 1.0
    return lambda: owner["scale"], functools.partial(owner.__setitem__, "scale")


def through_a_bound_method():
    table = {"scale": 1.0}
    get = table.get
    return lambda: get("scale"), functools.partial(table.__setitem__, "scale")


def through_a_member(kind):
    owner = type("Owner", (), {"scale": 1.0})()
    members = kind([owner])
    return lambda: max(member.scale for member in members), functools.partial(setattr, owner, "scale")


def through_an_import():
    module = sys.modules["settings_of_a_step"] = types.ModuleType("settings_of_a_step")
    module.scale = 1.0

    def read():
        from settings_of_a_step import scale

        return scale

    return read, functools.partial(setattr, module, "scale")


def through_a_new_class_attribute():
    kind = type("Derived", (type("Base", (), {"scale": 1.0}),), {})
    owner = kind()
    return lambda: owner.scale, functools.partial(setattr, kind, "scale")


def through_a_derived_rate():
    optimizer = optimizers.Adam().setup(L.Linear(1, 1))
    optimizer.t = 1
    return lambda: optimizer.alpha_t * 1000, functools.partial(setattr, optimizer, "alpha")


def through_getattr():
    optimizer = optimizers.SGD(1.0)
    return lambda: getattr(optimizer, "LR".lower()), functools.partial(setattr, optimizer, "lr")


def through_hyperparameters(is_held):
    optimizer = optimizers.SGD(1.0).setup(L.Linear(1, 1))
    held = optimizer.target.W.update_rule.hyperparam
    read = (lambda: held.lr) if is_held else (lambda: optimizer.hyperparam.lr)
    return read, functools.partial(setattr, optimizer, "lr")


def through_asdict():
    owner = dataclasses.make_dataclass("Owner", ["scale"])(1.0)
    return lambda: dataclasses.asdict(owner)["scale"], functools.partial(setattr, owner, "scale")


def through_a_proxy():
    table = {"scale": 1.0}
    proxy = types.MappingProxyType(table)
    return lambda: proxy["scale"], functools.partial(table.__setitem__, "scale")


def through_the_whole_of_a_namespace(read):
    owner, usual = types.SimpleNamespace(scale=1.0), types.SimpleNamespace(scale=1.0)
    return lambda: read(owner, usual), functools.partial(setattr, owner, "scale")


def through_a_cached_property():
    owner = type("Owner", (), {"scale": functools.cached_property(lambda self: 1.0)})()
    return lambda: owner.scale, functools.partial(setattr, owner, "scale")


def through_an_object_of_numpys():
    line = numpy.polynomial.Polynomial([1.0])
    return lambda: float(line.degree() + 1), lambda new: setattr(line, "coef", numpy.ones(int(new)))


def through_a_length(is_attribute):
    words, model = list(range(1 << 18)), dynchain.Link()
    model.words = words
    read = (lambda: len(model.words) % 5) if is_attribute else (lambda: len(words) % 5)
    return read, words.append


def through_an_item_among_others(is_written_out):
    table = {"scale": 1.0, "log": sys.stdout, "generator": numpy.random.default_rng()}
    read = (lambda: table["scale"]) if is_written_out else (lambda: table.get("other", 1.0))
    return read, lambda new: table.update(scale=new, other=new)


def through_an_optional_attribute(owner):
    return lambda: getattr(owner, "scale", 1.0), functools.partial(setattr, owner, "scale")


def through_a_private_attribute(owner):
    owner._scale = 1.0
    return lambda: owner._scale, functools.partial(setattr, owner, "_scale")


def through_a_special_name(owner):
    owner.__scale__ = 1.0
    return lambda: owner.__scale__, functools.partial(setattr, owner, "__scale__")


def through_a_name(owner):
    return lambda: len(owner.__name__), lambda new: setattr(owner, "__name__", str(new))


def through_new_bases():
    first, second = (type("Base", (), {"scale": scale}) for scale in (1.0, 3.0))
    owner = type("Derived", (first,), {})()
    return lambda: owner.scale, lambda new: setattr(type(owner), "__bases__", (second,))


def through_an_abstract_class():
    kind = abc.ABCMeta("Abstract", (), {})
    return lambda: 1.0 + isinstance("", kind), lambda new: kind.register(str)


def through_a_replaced_module():
    read, _ = through_an_import()
    return read, lambda new: sys.modules.update(settings_of_a_step=types.SimpleNamespace(scale=new))


def through_a_default_factory():
    table = collections.defaultdict(lambda: 1.0)
    return lambda: table.copy()[0], lambda new: setattr(table, "default_factory", lambda: new)


def through_the_class_of_a_key():
    members = {1}
    return lambda: 1.0 + isinstance(min(members), float), lambda new: (members.clear(), members.add(1.0))


def through_a_bound_format():
    owner, text = type("Owner", (), {"scale": 1.0})(), "{0.scale}".format
    return lambda: float(text(owner)), functools.partial(setattr, type(owner), "scale")


def through_a_frozen_link():
    model = optimizers.SGD().setup(L.Linear(1, 1)).target
    return lambda: 1.0 + model.update_enabled, lambda new: model.disable_update()


def through_the_class_of_a_link():
    layer, other = L.Linear(1, 1), type("Other", (L.Linear,), {"scale": 3.0})
    return lambda: getattr(layer, "scale", 1.0), lambda new: setattr(layer, "__class__", other)


def through_the_text_of_hyperparameters():
    optimizer = optimizers.SGD(1.0)
    return lambda: 1.0 + ("3" in repr(optimizer.hyperparam)), functools.partial(setattr, optimizer, "lr")


def through_the_defaults_of_a_function():
    def unused(scale=1.0):
        pass

    return lambda: unused.__defaults__[0], lambda new: setattr(unused, "__defaults__", (new,))


def through_a_held_argument(getter):
    cell, owner = [1.0], type("Owner", (), {"__getitem__": lambda self, key: key[0]})()
    get = getter(cell)
    return lambda: get(owner), functools.partial(cell.__setitem__, 0)


def through_the_whole_of_an_object(read):
    owner = type("Owner", (), {})()
    owner.scale = 1.0
    return lambda: float(read(owner)), functools.partial(setattr, owner, "scale")


PATHS = {
    "class of a link": through_the_class_of_a_link,
    "text of hyperparameters": through_the_text_of_hyperparameters,
    "defaults": through_the_defaults_of_a_function,
    "itemgetter": lambda: through_a_held_argument(operator.itemgetter),
    "methodcaller": lambda: through_a_held_argument(functools.partial(operator.methodcaller, "__getitem__")),
    "computed format": lambda: through_the_whole_of_an_object(lambda x: ("{0." + "SCALE}".lower()).format(x)),
    "reduce": lambda: through_the_whole_of_an_object(lambda x: x.__reduce__()[2]["scale"]),
    "new attribute of a parameter": lambda: through_an_optional_attribute(dynchain.Parameter()),
    "private attribute of a parameter": lambda: through_a_private_attribute(dynchain.Parameter()),
    "initializer": lambda: through_an_attribute(dynchain.initializers.Normal()),
    "compiled function": lambda: through_an_attribute(dynchain.compile(abs)),
    "cached function": lambda: through_an_attribute(functools.cache(lambda: 0)),
    "partial": lambda: through_an_attribute(functools.partial(abs)),
    "special name of a class": lambda: through_a_special_name(type("Owner", (), {})),
    "special name of a module": lambda: through_a_special_name(types.ModuleType("owner")),
    "name of a class": lambda: through_a_name(type("Owner", (), {})),
    "name of a function": lambda: through_a_name(lambda: 0),
    "made class": lambda: through_an_attribute(dataclasses.make_dataclass("Owner", [])),
    "bases": through_new_bases,
    "abstract class": through_an_abstract_class,
    "replaced module": through_a_replaced_module,
    "default factory": through_a_default_factory,
    "class of a key": through_the_class_of_a_key,
    "bound format": through_a_bound_format,
    "frozen link": through_a_frozen_link,
    "item among others": lambda: through_an_item_among_others(True),
    "missing item": lambda: through_an_item_among_others(False),
    "format": lambda: through_the_whole_of_a_namespace(lambda x, _: float("{0.scale}".format(x))),  # noqa: UP030, UP032
    "repr": lambda: through_the_whole_of_a_namespace(lambda x, _: 1.0 + ("3" in f"{x}")),
    "equality": lambda: through_the_whole_of_a_namespace(lambda x, usual: 1.0 + (x == usual)),
    "cached_property": through_a_cached_property,
    "polynomial": through_an_object_of_numpys,
    "length of a long list": lambda: through_a_length(False),
    "length of a long attribute": lambda: through_a_length(True),
    "asdict": through_asdict,
    "mapping proxy": through_a_proxy,
    "hyperparam": lambda: through_hyperparameters(False),
    "held hyperparam": lambda: through_hyperparameters(True),
    "property": lambda: through_a_descriptor(property, lambda value: value),
    "staticmethod": lambda: through_a_descriptor(staticmethod, lambda method: method()),
    "classmethod": lambda: through_a_descriptor(classmethod, lambda method: method()),
    "special method": through_a_special_method,
    "slots": lambda: through_an_attribute(dataclasses.make_dataclass("Owner", ["scale"], slots=True)(0)),
    "parameter": lambda: through_an_attribute(dynchain.Parameter()),
    "dict subclass": lambda: through_an_attribute(type("Owner", (dict,), {})()),
    "UserDict": lambda: through_an_item(collections.UserDict()),
    "ChainMap": lambda: through_an_item(collections.ChainMap()),
    "bound method": through_a_bound_method,
    "set": lambda: through_a_member(set),
    "dict key": lambda: through_a_member(dict.fromkeys),
    "import": through_an_import,
    "new class attribute": through_a_new_class_attribute,
    "derived rate": through_a_derived_rate,
    "getattr": through_getattr,
}


@pytest.mark.parametrize("path", PATHS)
def test_a_value_is_guarded_however_it_is_reached(place, path):
    def program(run):
        read, change = PATHS[path]()
        step = run.compile(lambda x: dynchain.as_variable(x) * read())
        for i, x in run.batches():
            if i == 6:
                change(3.0)
            yield step(x)

    assert replays(place, program) >= 6


@pytest.mark.parametrize("has_counters", [True, False])
def test_a_method_of_the_library_may_be_patched(place, monkeypatch, request, has_counters):
    if not has_counters:
        request.addfinalizer((patch := mock.patch.object(walk, "change_counters", lambda tables: None)).stop)
        patch.start()

    def program(run):
        step = run.compile(lambda x: dynchain.as_variable(x) * 2.0)
        for i, x in run.batches():
            if i == 6:
                monkeypatch.setattr(dynchain.Variable, "__mul__", dynchain.Variable.__add__)
            yield step(x)
        monkeypatch.undo()

    assert replays(place, program) >= 9


def test_a_parameter_may_be_reshaped_in_place(place):
    def program(run):
        bias = dynchain.Parameter(run.array()[0].copy().reshape(1, 8))
        step = run.compile(lambda x: (bias + x).array)
        for i, x in run.batches(8):
            if i == 4:
                bias.array.shape = 8, 1
            yield step(x)

    assert replays(place, program) >= 6


@pytest.mark.parametrize("is_held", [True, False])
def test_a_namespace_may_be_initialised_again(place, is_held):
    def program(run):
        space = types.SimpleNamespace(a=0)
        assign = space.__init__ if is_held else lambda a: space.__init__(a=a)
        step = run.compile(lambda x: (assign(a=1), dynchain.as_variable(x) * 2)[1])
        for _, x in run.batches(5):
            space.a = 0
            yield from (step(x), numpy.array(space.a))

    with pytest.warns(CompileWarning, match=r"changes .*\.a on the host"):
        replays(place, program)


def test_a_table_may_be_keyed_by_addresses(place):
    def address(x):
        return x.__array_interface__["data"][0] if isinstance(x, numpy.ndarray) else x.data.ptr

    def program(run):
        scales = {address(known := run.array()): 3.0}
        step = run.compile(lambda x: dynchain.as_variable(x) * scales.get(address(x), 1.0))
        return (step(x if i % 3 else known) for i, x in run.batches(6))

    with pytest.warns(CompileWarning, match="attribute (ptr|__array_interface__)"):
        replays(place, program)


RECOGNISERS = {
    "id": lambda x: functools.partial(lambda scales, y: scales.get(id(y), 1.0), {id(x): 3.0}),
    "in a tuple": lambda x: lambda y, pair=(x, None): 1.0 + (y is pair[0]),
    "operator": lambda x: functools.partial(operator.is_, x),
}


@pytest.mark.parametrize("way", RECOGNISERS)
def test_an_argument_is_recognised_by_its_identity(place, way):
    def program(run):
        scale = RECOGNISERS[way](known := run.array())
        step = run.compile(lambda x: dynchain.as_variable(x) * scale(x))
        return (step(x if i % 3 else known) for i, x in run.batches())

    with pytest.warns(CompileWarning, match="compares identities"):
        assert replays(place, program) == 8


EQUALS = {
    "float": lambda: float("0.5"),
    "NaN": lambda: float("nan"),
    "int": lambda: int("1000"),
    "string": lambda: "train"[:2] + "train"[2:].lower(),
    "tuple": lambda: tuple(range(2)),
    "list": lambda: [1, 2],
    "array": lambda: numpy.ones(2),
}
PLACES_OF_EQUALS = {
    "argument": lambda s, v: v,
    "attribute": lambda s, v: s.value,
    "long list": lambda s, v: s.values[70],
    "key": lambda s, v: max(s.table),
    "config": lambda s, v: dynchain.config.own_setting,
}


@pytest.mark.parametrize(
    ("kind", "where", "compare"),
    [
        *[(kind, "argument", lambda a, b: a is b) for kind in EQUALS],
        *[("float", where, lambda a, b: a is float(b)) for where in PLACES_OF_EQUALS],
        *[("string", "attribute", each) for each in (operator.is_, lambda a, b: id(a) == id(b))],
        *[("NaN", where, lambda a, b: a in (None, b)) for where in ("argument", "attribute")],
    ],
)
def test_equal_values_are_told_apart(place, kind, where, compare):
    def program(run):
        s, known, read = types.SimpleNamespace(), EQUALS[kind](), PLACES_OF_EQUALS[where]
        step = run.compile(lambda x, v: dynchain.as_variable(x) * (1.0 + compare(read(s, v), known)))
        for i, x in run.batches(14):
            v = i / 3 if kind == "NaN" and i < 4 else known if i % 7 > 3 else EQUALS[kind]()
            s.value, s.values, s.table = v, values, table
            values[70] = v
            table.clear()
            table[v if where == "key" else 0] = 0
            with dynchain.using_config("own_setting", v if where == "config" else None):
                yield step(x, v if where == "argument" else None)

    values, table = [0.0] * 100, {}
    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        replays(place, program)


@pytest.mark.parametrize("reads_the_count", [False, True])
def test_labels_named_t_are_no_count_of_updates(place, reads_the_count):
    def program(run):
        (model, optimizer), batch = run.trained(), collections.namedtuple("Batch", "x t")

        def step(batch):
            weight = (optimizer if reads_the_count else batch).t
            optimizer.update(lambda: dynchain.functions.mean(model(batch.x) * batch.t * weight))

        step = run.compile(step)
        for _, x in run.batches():
            step(batch(x, run.array()))
            yield model.W

    with pytest.warns(CompileWarning, match=r"reads .*\.t, or a rate") if reads_the_count else contextlib.nullcontext():
        assert replays(place, program) == (0 if reads_the_count else 11)


def test_is_between_other_objects_leaves_numbers_data(place, recordings):
    def program(run):
        s = types.SimpleNamespace(activation=dynchain.functions.relu, unset=object(), link=run.trained()[0])

        def forward(x, memory, weights):
            is_own = x is memory or type(x) is type(memory) or weights[0] is s.unset
            v = dynchain.Variable(x)
            is_own &= v.array is v.data and s.link.xp is v.xp
            return s.activation(x) * weights[0] if is_own and s.activation is not dynchain.functions.tanh else x

        step = run.compile(forward)
        return (step(x, x, [i / 7]) for i, x in run.batches())

    assert replays(place, program) == 11 and len(recordings) == 1


@pytest.mark.parametrize("read", [lambda x: x.rank, lambda x: len(x.creator.label), lambda x: x.array.base is None])
def test_what_a_stand_in_lacks_is_read_from_the_argument(place, read):
    def program(run):
        step, h = run.compile(lambda x: x * float(read(x))), dynchain.Variable(run.array())
        for i in range(6):
            yield step(h := dynchain.functions.relu(h) if i % 2 else h.T)

    with pytest.warns(CompileWarning, match="graph from before|attribute base"):
        replays(place, program)


@pytest.mark.parametrize("make", [lambda: dynchain.initializers.Constant(2.0), dynchain.initializers.One])
def test_the_settings_of_an_initializer_are_guarded(place, make):
    def program(run):
        initializer = make()

        @run.compile
        def step(x):
            initializer(x)
            return x

        for i, x in run.batches(7):
            if i == 4:
                initializer.fill_value = 3.0
            yield step(x)

    assert replays(place, program) >= 4


def test_pretrained_weights_are_no_part_of_a_step(place):
    def program(run):
        link = L.Linear(8, 40_000, initialW=numpy.full((40_000, 8), 0.1, "f")).to_device(place.device)
        step = run.compile(lambda x, name="W": getattr(link, name).array[:8])
        return (step(x) for _, x in run.batches(4))

    assert replays(place, program) == 3
