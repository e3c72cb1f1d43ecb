"""Sharded optimizers. Each rank also trains a plain model on all ranks' batches, and compares."""

import copy
import functools
import os
import tracemalloc
import warnings

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dynchain
import dynchain.distributed as mn
import dynchain.functions as F
import dynchain.links as L
from dynchain import optimizer_hooks as hooks
from dynchain import optimizers, serializers, training
from dynchain.backends.cuda import to_cpu
from dynchain.iterators import SerialIterator
from tests.distributed.training_checks import configured
from tests.optimizers.small_models import Weight


class Net(dynchain.Chain):
    """It has a tied weight, one that no loss uses, a scalar, an empty one, and one that divides evenly."""

    def __init__(self, seed=0, dtype="float32", lazy=False):
        super().__init__()
        dynchain.seed(seed)
        with self.init_scope():
            self.first, self.second, self.again = L.Linear(None if lazy else 5, 7), L.Linear(7, 7), L.Linear(7, 7)
            self.out, self.unused = L.Linear(7, 48), L.Linear(3, 2)
            self.gain, self.nothing = dynchain.Parameter(1.0, ()), dynchain.Parameter(0.0, (0, 2))
        self.again.W = self.second.W
        self.astype(dtype)

    def forward(self, x, t):
        h = F.tanh(self.first(F.cast(x, self.gain.dtype)))
        y = self.out(F.tanh(self.again(F.tanh(self.second(h))))) * self.gain
        return F.softmax_cross_entropy(F.cast(y, "f"), t)


def batch(step, rank):
    random = numpy.random.RandomState(100 * step + rank)
    return random.randn(4, 5).astype("f"), random.randint(3, size=4).astype("i")


def mean_loss(model, step, ranks):
    return sum(model(*model.device.send(batch(step, rank))) for rank in range(ranks)) / ranks


class Normalized(optimizers.UpdateRule):
    """A user's rule that needs the whole gradient, and keeps a number as well as an array."""

    def init_state(self, param):
        self.state.update(m=numpy.zeros_like(param.array), calls=0)

    def update_core(self, param):
        self.state["calls"] += 1
        self.state["m"] = 0.5 * self.state["m"] + param.grad / (1 + numpy.linalg.norm(param.grad))
        param.array = param.array - self.state["m"] / self.state["calls"]


class OwnMethod(optimizers.GradientMethod):
    def create_update_rule(self):
        return Normalized()


class CentredRule(optimizers.MomentumSGDRule):
    """It inherits `is_elementwise`, and is not."""

    def update_core(self, param):
        centre(self, param)
        super().update_core(param)


def centre(rule, param):
    if param.ndim == 2 and param.size:
        param.grad -= param.grad.mean(1, keepdims=True)


centre.call_for_each_param = True


def by_largest(optimizer):
    params = list(optimizer.target.params())
    largest = sum(abs(param.grad).max() for param in params if param.size)
    for param in params:
        param.grad /= largest


def shrink(optimizer):
    for param in optimizer.target.params():
        param.array *= 0.999


def hooked(optimizer, *added):
    for hook in added:
        optimizer.add_hook(hook, timing="post" if hook is shrink else "auto")
    return optimizer


def grouped(optimizer, **settings):
    optimizer.add_group(optimizer.target.out, **settings)
    return optimizer


def scaled(optimizer, **settings):
    optimizer.loss_scaling(**settings)
    return optimizer


def with_odd_parameters(optimizer):
    model = optimizer.target
    model.first.W.array = numpy.asfortranarray(model.first.W.array)
    model.again.b.array = model.second.b.array
    model.unused.W.array = model.out.W.array[:2, 1:4]
    model.out.b.update_rule.add_hook(hooks.GradientLARS())
    model.second.W.update_rule = CentredRule(optimizer.hyperparam)
    model.first.b.update_rule.enabled = False
    model.gain.requires_grad = False
    return hooked(optimizer, hooks.WeightDecay(0.1))


def clipped(optimizer):
    return hooked(optimizer, hooks.GradientClipping(0.3))


ADAM, MOMENTUM = functools.partial(optimizers.AdamW, 0.01, eps=1e-4, weight_decay=0.1), optimizers.MomentumSGD
RECIPES = {
    "adam": (ADAM, lambda o: scaled(grouped(clipped(o), alpha=0.03), scale=64), "float32"),
    "elementwise": (
        MOMENTUM,
        lambda o: hooked(o, hooks.WeightDecay(0.1), hooks.Lasso(0.1), hooks.GradientHardClipping(-0.1, 0.1)),
        "float64",
    ),
    "whole": (functools.partial(optimizers.Muon, steps=1), clipped, "float32"),
    "adafactor": (optimizers.Adafactor, lambda o: grouped(o, lr=0.1), "float32"),
    "own rule": (OwnMethod, clipped, "float32"),
    "parameter hooks": (MOMENTUM, lambda o: hooked(o, hooks.GradientLARS(weight_decay=0.1), centre), "float32"),
    "model hook": (MOMENTUM, lambda o: hooked(clipped(o), by_largest, hooks.WeightDecay(0.1), shrink), "float32"),
    "average": (ADAM, lambda o: hooked(o, shrink, optimizers.MovingAverage(o.target, 0.5)), "float32"),
    "odd": (functools.partial(MOMENTUM, 0.1), with_odd_parameters, "float32"),
    "bfloat16": (ADAM, clipped, "bfloat16"),
    "float16": (MOMENTUM, lambda o: scaled(hooked(o, by_largest, shrink), interval=2), "float16"),
}


def build(name, comm=None, seed=0, device=-1, shard=True, lazy=False):
    make, prepare, dtype = RECIPES[name]
    optimizer = make() if comm is None else mn.create_multi_node_optimizer(make(), comm, shard=shard)
    return prepare(optimizer.setup(Net(seed, dtype, lazy).to_device(device)))


def whole(optimizer):
    """All that would be saved, on every rank."""
    both = {"optimizer": optimizer, "model": optimizer.target}
    if (comm := getattr(optimizer, "communicator", None)) is None:
        return copy.deepcopy(serializers.serialize(both))
    with optimizer.gathered_state(root=comm.size - 1):
        saved = copy.deepcopy(serializers.serialize(both)) if comm.rank == comm.size - 1 else None
    assert len(set(comm.allreduce_obj([b"".join(to_cpu(p.array).tobytes() for p in optimizer.target.params())]))) == 1
    return comm.bcast_obj(saved, root=comm.size - 1)


def assert_alike(ours, theirs, tolerance=2e-5):
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    for key, value in ours.items():
        assert (value.shape, value.dtype) == (theirs[key].shape, theirs[key].dtype), key
        if value.dtype.kind in "fV":
            assert_allclose(value.astype("d"), theirs[key].astype("d"), tolerance, tolerance, err_msg=key)
        else:
            assert_array_equal(value, theirs[key], err_msg=key)


def compare(comm, name, device=-1, compiles=False, lazy=False):
    """Half precision rounds each rank's gradient, so that is compared with unsharded ranks."""
    is_half = RECIPES[name][2].endswith("16")
    plain = build(name, comm if is_half else None, device=device, shard=False, lazy=lazy)
    for step in range(steps := 5 if compiles else 3):
        if is_half:
            plain.update(plain.target, *plain.target.device.send(batch(step, comm.rank)))
        else:
            plain.update(mean_loss, plain.target, step, comm.size)
    optimizer = build(name, comm, comm.rank, device, lazy=lazy)
    model = optimizer.target

    def train(x, t):
        optimizer.update(model, x, t)

    train = dynchain.compile(train, strict=True) if compiles else train
    for step in range(steps):
        train(*model.device.send(batch(step, comm.rank)))
    assert not compiles or train.calls["replayed"] >= 3, train.explain()
    assert all(param.grad is None for param in model.params())
    assert_alike(whole(optimizer), whole(plain), 2e-2 if is_half and device >= 0 else 2e-5 if device < 0 else 2e-4)
    return optimizer, plain


def state_size(optimizer):
    rules = [param.update_rule for param in optimizer.target.params()]
    return sum(x.size for rule in rules for x in [*(rule.state or {}).values(), rule._master] if x is not None)


def check_sharded_training_equals_plain_training(comm, folder):
    small = configured(comm, bucket_bytes=200)
    for name in RECIPES:
        optimizer, plain = compare(small, name)
        if name in ("adam", "whole", "bfloat16"):
            assert comm.allreduce_obj(state_size(optimizer)) == state_size(plain) > 1.3 * state_size(optimizer)
            assert_allclose(*[each._hooks.pre["GradientClipping"].norm for each in (optimizer, plain)], 1e-5)
    compare(comm, "adam", lazy=True)
    compare(configured(comm, bucket_bytes=1), "whole")


def check_sharding_follows_a_changing_model(comm, folder):
    """By hand, with accumulation. Each change moves state between the ranks."""
    changes = [
        lambda o: None,
        lambda o: o.target.first.freeze(),
        lambda o: o.target.add_link("late", L.Linear(9, 9, initialW=1.0)),
        lambda o: o.target.out.W.update_rule.add_hook(centre),
        lambda o: o.add_hook(hooks.GradientLARS()),
        lambda o: o.target.first.unfreeze(),
        lambda o: o.remove_hook("GradientLARS"),
        lambda o: o.target.second.disable_update(),
        lambda o: o.target.second.enable_update(),
    ]
    optimizer, plain = build("adam", configured(comm, bucket_bytes=300)), build("adam")
    for step, change in enumerate(changes):
        for each in optimizer, plain:
            change(each)
            each.target.cleargrads()
        for half in 0, 1:
            mean_loss(plain.target, 2 * step + half, comm.size).backward(loss_scale=64)
            optimizer.target(*batch(2 * step + half, comm.rank)).backward(loss_scale=64)
        plain.update(), optimizer.update()
    assert_alike(whole(optimizer), whole(plain))


def check_a_rank_with_no_share_skips_and_clips(comm, folder):
    """One weight, so rank 0 has all there is. Rank 1 has the overflow, and once the only gradient."""
    optimizer = mn.create_multi_node_optimizer(MOMENTUM(0.25, 0), comm, shard=True).setup(model := Weight("float16"))
    optimizer.add_hook(clipping := hooks.GradientClipping(1))
    optimizer.loss_scaling(interval=1)
    seen = []
    with warnings.catch_warnings(record=True, action="always") as caught, numpy.errstate(all="ignore"):
        for step in range(3):
            optimizer.update(model, 60000.0 if (step, comm.rank) == (1, 1) else 2.0)
            seen.append((model.w.item(), optimizer._loss_scale, model.w.update_rule.t))
    assert seen == [(0.75, 2, 1), (0.75, 1, 1), (0.5, 2, 2)] and clipping.norm == 2
    assert sum("Skipping" in str(warning.message) for warning in caught) == 1
    if comm.rank == 1:
        model(comm.size / 2).backward(loss_scale=8)
    optimizer.update()
    assert model.w.item() == 0.375
    loss = model()
    optimizer.update(lambda: loss)
    with pytest.raises(RuntimeError, match="last update"):
        optimizer.update(lambda: loss)


def check_sharded_clipping_of_a_gradient_whose_square_overflows(comm, folder):
    optimizer = mn.create_multi_node_optimizer(MOMENTUM(0.25, 0), comm, shard=True).setup(model := Weight("float32"))
    optimizer.add_hook(hooks.GradientClipping(1))
    optimizer.update(model, 1e25)
    assert_allclose(model.w.item(), 0.75, 1e-6)


def check_sharded_noise_is_that_of_unsharded_ranks(comm, folder):
    results = []
    for shard in False, True:
        optimizer = hooked(build("adam", comm, comm.rank, shard=shard), hooks.GradientNoise(1))
        optimizer.update(optimizer.target, *batch(0, comm.rank))
        results.append(whole(optimizer))
    assert_alike(*results)


def check_whole_gradients_are_freed_during_backward(comm, folder):
    model = L.Linear(128, 128, nobias=True).repeat(24)
    optimizer = mn.create_multi_node_optimizer(optimizers.SGD(), configured(comm, bucket_bytes=1), shard=True)
    optimizer.setup(model).update(loss := lambda: F.sum(model(numpy.zeros((1, 128), "f"))))
    tracemalloc.start()
    optimizer.update(loss)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (1 / comm.size + 0.45) * 4 * model.count_params()


def check_sharded_state_is_saved_whole_or_not_at_all(comm, folder):
    folder.mkdir(exist_ok=True)
    for name in "bfloat16", "own rule":
        optimizer, path = build(name, comm), folder / name
        optimizer.update(optimizer.target, *batch(0, comm.rank))
        if comm.rank == 0:
            with pytest.raises(RuntimeError, match="only its share"):
                serializers.save_npz(path, optimizer)
            assert not path.exists()
        with optimizer.gathered_state():
            if comm.rank == 0:
                serializers.save_npz(path, {"optimizer": optimizer, "model": optimizer.target})
            with pytest.raises(RuntimeError, match="gathered_state"):
                optimizer.update()
        saved = whole(optimizer)
        others = [build(name, comm, 1, shard=False), build(name, comm, 1, lazy=True), optimizer]
        for each in others:
            if each is optimizer:  # A load that fails leaves the shares as they were.
                each.update(each.target, *batch(1, comm.rank))
                before = whole(each)
                with pytest.raises(KeyError, match="absent"):
                    serializers.load_npz(path, {"optimizer": each, "absent": 0})
                assert_alike(whole(each), before, 0)
            serializers.load_npz(path, {"optimizer": each, "model": each.target})
            assert_alike(whole(each), saved, 0)
            each.update(each.target, *batch(2, comm.rank))
        for each in others[1:]:
            assert_alike(whole(each), whole(others[0]))


def check_what_cannot_be_sharded_is_refused(comm, folder):
    class Twice(optimizers.SGD):
        def update(self):
            pass

    with pytest.raises(TypeError, match="`update` as it is, got Twice"):
        mn.create_multi_node_optimizer(Twice(), comm, shard=True)
    with pytest.raises(ValueError, match="'dummy'"):
        mn.create_multi_node_optimizer(optimizers.SGD(), configured(comm, "dummy"), shard=True)
    with pytest.raises(RuntimeError, match="is sharded"):
        build("adam", comm).actual_optimizer.update()
    with pytest.raises(ValueError, match="sharded already"):
        mn.create_multi_node_optimizer(build("adam", comm).actual_optimizer, comm)
    with pytest.raises(ValueError, match="sharded over 1"):
        mn.create_multi_node_checkpointer("job", comm, path=folder).save(build("adam", comm.split(comm.rank, 0)), 1)


def make_trainer(comm, folder, stop, name="bfloat16", seed=0, shard=True):
    data = dynchain.datasets.TupleDataset(*map(numpy.concatenate, zip(*[batch(step, 0) for step in range(9)])))
    optimizer = build(name, comm, 100 * seed + comm.rank, shard=shard, lazy=True)
    iterator = SerialIterator(mn.scatter_dataset(data, comm, shuffle=True), 2)
    return training.Trainer(training.StandardUpdater(iterator, optimizer), (stop, "iteration"), folder)


def resumed(comm, folder, stop, *args, cp_interval=5, gc_interval=5, **options):
    trainer = make_trainer(comm, folder, stop, *args, **options)
    checkpointer = mn.create_multi_node_checkpointer("job", comm, cp_interval, gc_interval)
    trainer.extend(checkpointer, trigger=(2, "iteration"))
    checkpointer.maybe_load(trainer)
    return trainer


def state_of(trainer):
    return whole(trainer.updater.get_optimizer("main"))


def check_sharded_checkpoints_load_on_any_number_of_ranks(comm, folder):
    """From all ranks to one fewer and back, sharded or not."""
    fewer = comm.split(comm.rank == 0, comm.rank)
    for name, shards in ("bfloat16", (True, False, True)), ("own rule", (False, True, True)):
        expected = progress = None
        for stage, (group, shard) in enumerate(zip((comm, fewer, comm), shards)):
            if group is comm or comm.rank > 0:
                with warnings.catch_warnings(record=True, action="always") as caught:
                    trainer = resumed(group, folder / name, 2 * stage + 2, name, stage, shard=shard)
                assert ["ranks resume" in str(x.message) for x in caught] == [True] * (stage > 0 and group.rank == 0)
                if stage:
                    assert_alike(state_of(trainer), expected, 0)
                    assert trainer.updater.iteration == 2 * stage
                    assert 0 <= progress - trainer.updater.epoch_detail < group.size / 36  # Less than one example.
                trainer.run()
                expected, progress = state_of(trainer), trainer.updater.epoch_detail
            expected, progress = comm.bcast_obj((expected, progress), root=1)


def check_hosts_need_no_common_folder_for_shards(comm, folder):
    own = folder / str(comm.rank)
    (unbroken := resumed(comm, own, 3)).run()
    files = numpy.load(own / f"job.{comm.rank}.2"), state_of(unbroken)
    share, total = (sum(x.size for key, x in file.items() if "/W" in key and x.ndim) for file in files)
    assert share < 0.8 * total and comm.allreduce_obj(share) == total
    again = resumed(comm, folder / str((comm.rank + 1) % comm.size), 3, seed=1)  # The hosts come back in another order.
    assert again.updater.iteration == 2
    again.run()
    assert_alike(state_of(again), state_of(unbroken), 0)
    with pytest.raises(ValueError, match="None of them has all its files"):
        resumed(comm.split(comm.rank, 0), own, 3)


def check_snapshots_of_a_sharded_optimizer(comm, folder):
    def run(stop, seed):
        trainer = make_trainer(comm, folder, stop, seed=seed)
        snapshot = training.extensions.snapshot(autoload=True)
        trainer.extend(mn.extensions.multi_node_snapshot(comm, snapshot, []), trigger=(2, "iteration"))
        trainer.run()
        return state_of(trainer)

    assert_alike(run(2, 0), run(2, 1), 0)
    assert os.listdir(folder) == ["snapshot_iter_2"]
    trainer = make_trainer(comm, folder, 1)
    trainer.extend(training.extensions.snapshot(), trigger=(1, "iteration"))
    with pytest.raises(RuntimeError, match="only its share"):
        trainer.run(show_loop_exception_msg=False)
    assert trainer.updater.iteration == 0
