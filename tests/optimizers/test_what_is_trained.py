"""An optimizer changes the parameters that the program says, once each, and says when the program has slipped."""

import copy
import functools
import pickle
import types

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import Chain, ChainList, optimizer_hooks, serializers
from dynchain.optimizers import SGD, Adam, MomentumSGD
from tests.optimizers.small_models import Weight, assert_weights, compiled, pair

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def same_parameter():
    model = pair()
    model.b.w = model.a.w
    return model


def same_link():
    return Chain(a=(link := Weight()), b=link)


def same_array():
    return Chain(a=(link := Weight()), b=link.copy("share"))


TIES = pytest.mark.parametrize("tied", [same_parameter, same_link, same_array])


@TIES
def test_a_shared_parameter_is_updated_once(place, tied):
    model = tied().to_device(place.device)
    optimizer = SGD(0.1).setup(model)
    step = compiled(place, lambda: optimizer.update(lambda: model.a() + model.b()))
    for count in range(1, 6):
        step()
        assert_weights(model, 1 - 0.2 * count, 1 - 0.2 * count)


@TIES
def test_a_shared_parameter_is_one_to_state_hooks_and_counts(tied):
    model, alone = tied(), Weight()
    for link, loss in ((model, lambda: model.a() + model.b(2)), (alone, lambda: alone(3))):
        optimizer = MomentumSGD(0.1).setup(link)
        optimizer.add_hook(optimizer_hooks.WeightDecay(0.5))
        optimizer.add_hook(optimizer_hooks.GradientClipping(3.4))
        for _ in range(3):
            optimizer.update(loss)
    assert_weights(model, *[alone.w.item()] * 2)
    assert model.count_params() == 1


@TIES
@pytest.mark.parametrize("mode", ["share", "copy", "init"])
def test_copies_keep_a_tie_and_add_its_gradient_once(tied, mode):
    model = tied()
    twin = model.copy(mode)
    assert twin.a.w.array is twin.b.w.array
    (twin.a() + twin.b()).backward()
    model.addgrads(twin)
    SGD(0.1).setup(model).update()
    assert_weights(model, 0.8, 0.8)


@TIES
def test_files_keep_every_name_and_two_values_get_a_warning(tied):
    optimizer = Adam().setup(model := tied())
    optimizer.update(model.a)
    assert {"a/w/m", "b/w/m"} <= serializers.serialize(optimizer).keys()
    saved = {key: values.copy() for key, values in serializers.serialize(model).items()}
    assert saved.keys() == {"a/w", "b/w"}
    serializers.NpzDeserializer(saved).load(tied())
    saved["b/w"][:] = 3
    with pytest.warns(UserWarning, match="/a/w and /b/w are one parameter"):
        serializers.NpzDeserializer(saved).load(model)
    assert_weights(model, 3, 3)


def test_disabling_before_setup_holds_until_it_is_undone():
    model = pair()
    model.a.disable_update()
    for optimizer in (SGD(0.1), SGD(0.1)):
        optimizer.setup(model).update(lambda: model.a() + model.b())
    assert_weights(model, 1, 0.8)
    model.a.w.update_rule.enabled = True
    SGD(0.1).setup(model).update(model.a)
    assert_weights(model, 0.9, 0.8)


def test_layers_that_join_after_setup_are_trained(place):
    model = Chain(a=Weight(), rest=ChainList()).to_device(place.device)
    optimizer = SGD(0.1).setup(model)
    step = compiled(place, lambda: optimizer.update(lambda: model.a() + sum(link() for link in model.rest)))
    for _ in range(4):
        step()
    model.rest.extend([model.a.copy("copy"), Weight().to_device(place.device)])
    model.a = Weight().to_device(place.device)
    for _ in range(4):
        step()
    assert_weights(model, 0.6, 0.2, 0.6)


def test_a_layer_that_leaves_and_returns_keeps_its_state():
    optimizer = MomentumSGD(0.1, 0.5).setup(model := Chain(head=(first := Weight())))
    for head in (first, Weight(), first):
        model.head = head
        optimizer.update(head)
    assert_weights(model, 0.75)


def test_a_file_from_before_a_layer_joined_still_loads():
    optimizer = Adam().setup(model := ChainList(Weight()))
    optimizer.update(model[0])
    saved = serializers.serialize(optimizer)
    model.append(Weight())
    serializers.NpzDeserializer(saved).load(optimizer)
    assert [param.update_rule.t for param in model.params()] == [1, 0]


@pytest.mark.parametrize(
    "holder",
    [
        *(lambda x: x, lambda x: [x], lambda x: {"k": (x,)}, lambda x: x.w, ChainList),
        *(lambda x: lambda: x(), lambda x: x.forward, functools.partial, lambda x: types.SimpleNamespace(k=[x])),
    ],
)
def test_an_unregistered_layer_gets_one_warning(holder):
    model, stray = pair(), Weight()
    model.a.stray = holder(stray)
    optimizer = SGD(0.1).setup(model)
    optimizer.update(model.a)
    with pytest.warns(UserWarning, match=r"will not train Chain\.a\.stray.*init_scope"):
        optimizer.update(lambda: model.a() + stray())
    optimizer.update(lambda: model.b() + stray())


@pytest.mark.parametrize("excuse", [dynchain.Link.freeze, dynchain.Link.disable_update, lambda link: SGD().setup(link)])
def test_an_unregistered_layer_may_be_meant(excuse):
    model = Weight()
    model.other = Weight()
    excuse(model.other)
    SGD(0.1).setup(model).update(lambda: model() + model.other())
    assert_weights(model, 0.9)


@pytest.mark.parametrize("clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_two_optimizers_of_one_link_keep_their_own_rules(clone):
    model = Weight()
    first, second = clone((MomentumSGD(0.1, 0.5).setup(model), SGD(0.5).setup(model)))
    model = first.target
    for optimizer, expected in ((first, 0.9), (second, 0.4), (first, 0.25)):
        optimizer.update(model)
        assert_weights(model, expected)
    assert "w/v" in serializers.serialize(first)
    model.disable_update()
    first.update(model)
    assert_weights(model, 0.25)


def test_two_compiled_steps_with_an_optimizer_each(place):
    model = Weight().to_device(place.device)
    first, second = SGD(0.01).setup(model), SGD(0.1).setup(model)
    one, other = compiled(place, lambda: first.update(model)), compiled(place, lambda: second.update(model))
    for _ in range(5):
        one(), other()
    assert_weights(model, 0.45)


def test_a_frozen_parameter_gets_no_gradient_and_no_update(place):
    model = pair().to_device(place.device)
    optimizer = SGD(0.1).setup(model)
    optimizer.add_hook(optimizer_hooks.WeightDecay(1))
    step = compiled(place, lambda: optimizer.update(lambda: model.a(0.0) + model.b(0.0)))
    for _ in range(4):
        step()
    assert model.a.freeze() is model.a and not model.a.update_enabled
    for _ in range(4):
        step()
    assert model.a.w.grad is None
    model.a.unfreeze()
    step()
    assert_weights(model, 0.9**5, 0.9**9)


def test_freezing_spares_the_work_and_holds_for_a_graph_in_hand():
    layer, x = L.Linear(3), dynchain.Variable(numpy.ones((2, 3), "f"))
    layer.W.requires_grad = False
    y = layer(x)
    assert 1 not in y.creator._wanted
    layer.b.requires_grad = False
    F.sum(y).backward()
    assert layer.W.grad is None and layer.b.grad is None and x.grad is not None


def test_hooks_see_only_what_is_updated(place):
    model, seen = pair().to_device(place.device), []
    optimizer = SGD(0.1).setup(model)
    optimizer.add_hook(optimizer_hooks.GradientClipping(1))

    def note(rule, param):
        seen.append(param)

    note.call_for_each_param = True
    optimizer.add_hook(note)
    model.a.disable_update()
    optimizer.update(lambda: model.a(1000.0) + model.b())
    assert_weights(model, 1, 0.9)
    assert [id(param) for param in seen] == [id(model.b.w)]
    assert place.fetch(model.a.w.grad) == 1000


def test_the_first_step_needs_no_cleargrads(place):
    model = pair().to_device(place.device)
    assert all(param._grad_var is None for param in model.params())
    model.a().backward()
    SGD(0.1).setup(model).update()
    assert_weights(model, 0.9, 1)


@pytest.mark.parametrize("through", [lambda f: f(), F.forget])
@pytest.mark.parametrize("clears", [True, False])
def test_a_graph_from_before_the_last_update_is_refused(place, through, clears):
    optimizer = SGD(0.1).setup(model := Weight().to_device(place.device))
    loss = through(lambda: model() ** 2)
    loss.backward()
    optimizer.update()
    if clears:
        model.cleargrads()
    loss.backward()
    model.w.grad *= 0.5
    with pytest.raises(RuntimeError, match=r"gradient of /w .* before this optimizer's last update"):
        optimizer.update()
    optimizer.update(model)
    assert_weights(model, 0.7)


@pytest.mark.parametrize("overwrite", [dynchain.Link.copyparams, lambda a, b: a.load_state_dict(b.state_dict())])
def test_weights_that_are_overwritten_before_backward_are_not_updated(overwrite):
    model = dynchain.links.Linear(2, 1)
    optimizer, loss = SGD(0.1).setup(model), F.sum(model(numpy.ones((1, 2), "f")))
    overwrite(model, dynchain.links.Linear(2, 1, initialW=3))
    with pytest.raises(RuntimeError, match="copied or loaded"):
        optimizer.update(lambda: loss)
    optimizer.update(lambda: F.sum(model(numpy.ones((1, 2), "f"))))
    numpy.testing.assert_allclose(model.W.array, 2.9)


@pytest.mark.parametrize("shares_an_optimizer", [False, True])
def test_the_usual_order_of_a_gan_keeps_its_numbers(shares_an_optimizer):
    model = pair()
    optimizers = [SGD(0.1).setup(link) for link in ([model] if shares_an_optimizer else [model.a, model.b])]
    critic = generator = 1
    for _ in range(3):
        score = F.sum(model.a.w * model.b.w)
        for link, optimizer in ((model.a, optimizers[0]), (model.b, optimizers[-1])):
            model.disable_update()
            link.enable_update()
            optimizer.update(lambda: score)  # noqa: B023
        critic -= 0.1 * generator
        generator -= 0.1 * critic
    assert_weights(model, critic, generator)


@pytest.mark.parametrize("name", ["learning_rate", "weight_decay_rat", "momentum"])
@pytest.mark.parametrize("holder", [lambda o: o, lambda o: o.hyperparam, lambda o: o.target.w.update_rule.hyperparam])
def test_a_misnamed_hyperparameter_gets_one_warning(name, holder):
    optimizer = Adam().setup(Weight())
    holder(optimizer).my_note = 1
    with pytest.warns(UserWarning, match=f"'{name}' has no effect.*alpha") as caught:
        setattr(holder(optimizer), name, 0.1)
        optimizer.update()
        optimizer.update()
    assert len(caught) == 1 and getattr(holder(optimizer), name) == 0.1
    assert not hasattr(Adam(), name)


@pytest.mark.parametrize("given", [lambda m: m, lambda m: m.params(), lambda m: [*m.params()], lambda m: [{"lr": 1}]])
def test_parameters_are_no_hyperparameter(given):
    with pytest.raises(TypeError, match=r"alpha must be a number.*setup\(model\)"):
        Adam(given(Weight()))


def test_a_class_is_no_hook():
    with pytest.raises(TypeError, match=r"pass GradientClipping\(\.\.\.\)"):
        SGD().setup(Weight()).add_hook(dynchain.optimizer_hooks.GradientClipping)


def test_backward_without_a_graph_warns():
    model = Weight()
    with dynchain.no_backprop_mode():
        unrecorded = model()
    for loss in (unrecorded, F.sum(model.w.array), dynchain.Variable(model().array), Weight().freeze()()):
        with pytest.warns(UserWarning, match="no graph"):
            loss.backward()
    model.w.backward()
    assert model.w.grad == 1


def test_a_misnamed_setting_warns_and_ones_own_do_not():
    with pytest.warns(UserWarning, match="'training'.*'train'"), dynchain.using_config("training", False):
        assert dynchain.config.train
    with pytest.warns(UserWarning, match="'enable_backprob'.*'enable_backprop'"):
        dynchain.config.enable_backprob = False
    del dynchain.config.enable_backprob
    for name in ("my_flag", "use_bn", "train_ratio"):
        with dynchain.using_config(name, 3):
            assert getattr(dynchain.config, name) == 3


@pytest.mark.parametrize("view", [numpy.transpose, numpy.ravel])
def test_weights_that_are_tied_by_a_view_get_one_warning(view):
    model = ChainList(L.Linear(2, 3), L.Linear(2, 3))
    model[1].W = dynchain.Parameter(view(model[0].W.array))
    optimizer = SGD().setup(model)
    with pytest.warns(UserWarning, match="/0/W and /1/W are views of one array"):
        optimizer.update(lambda: F.sum(model[0].W) + F.sum(model[1].W))
    optimizer.update(lambda: F.sum(model[0].b))


def test_parts_of_one_buffer_are_not_tied():
    model, flat = ChainList(L.Linear(2, 2), L.Linear(2, 2)), numpy.ones((2, 2, 2), "f")
    model[0].W.array, model[1].W.array = flat
    SGD(0.25).setup(model).update(lambda: F.sum(model[0].W))
    assert flat.mean((1, 2)).tolist() == [0.75, 1]


def test_a_setting_on_the_wrong_object_is_named():
    model = Weight()
    with pytest.warns(UserWarning, match=r"link\.freeze"):
        model.requires_grad = False
    optimizer = SGD().setup(model)
    model.w.update_rule.lr = 0.5
    with pytest.warns(UserWarning, match="'lr' on an update rule"):
        optimizer.update(model)


@pytest.mark.filterwarnings("error")
def test_clipping_takes_gradients_whose_squares_overflow():
    model = pair()
    optimizer = SGD(0.1).setup(model)
    optimizer.add_hook(clipping := optimizer_hooks.GradientClipping(1))
    optimizer.update(lambda: model.a() * 3e25 + model.b() * 4e25)
    assert_weights(model, 0.94, 0.92)
    assert float(clipping.norm) == pytest.approx(5e25)
