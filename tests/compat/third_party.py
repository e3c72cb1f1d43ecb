"""Runs libraries that were written for Chainer, unchanged, and compares their results with Chainer's. Not run in CI.

Each of the two Pythons needs chainercv2, chainercv, chainerrl and chainer-chemistry (docs/migration.md says how to
install them), and what those import: six, future, cached-property, gym==0.17.3, pandas, scikit-learn, tqdm, Pillow.

    PYTHON_WITH_CHAINER tests/compat/third_party.py record FOLDER [CASE ...]
    dynchain run tests/compat/third_party.py check FOLDER [CASE ...]

`record` saves seeded random weights and Chainer's results; `check` loads those weights. Nothing is downloaded.
"""

import functools
import pathlib
import random
import sys
import traceback

import chainer
import chainer.functions as F
import numpy

TOLERANCE = 1e-3
"""Of an array's largest value. Rounding differences grow through a deep float32 network."""

# Name: the side of the input image.
CHAINERCV2 = {
    **dict.fromkeys(
        [
            "resnet20_cifar10",
            "preresnet20_cifar10",
            "seresnet20_cifar10",
            "densenet40_k12_bc_cifar10",
            "nin_cifar10",
            "pyramidnet110_a48_cifar10",
            "resnext20_16x4d_cifar10",
            "diaresnet20_cifar10",
            "ror3_56_cifar10",
            "rir_cifar10",
            "shakeshakeresnet20_2x16d_cifar10",
            "resdropresnet20_cifar10",
            "shakedropresnet20_cifar10",
            "wrn20_10_1bit_cifar10",
            "xdensenet40_2_k24_bc_cifar10",
        ],
        32,
    ),
    **dict.fromkeys(
        [
            "resnet10",
            "cbam_resnet18",
            "bam_resnet18",
            "mobilenetv2_wd4",
            "mobilenetv3_small_w7d20",
            "efficientnet_b0b",
            "shufflenet_g3_wd4",
            "shufflenetv2_wd2",
            "squeezenet_v1_1",
            "sqnxt23_w1",
            "darknet_tiny",
            "ghostnet",
            "mixnet_s",
            "condensenet74_c8_g8",
            "dicenet_wd5",
            "espnetv2_wd2",
            "octresnet10_ad2",
            "resnestabc14",
            "regnetx002",
            "dla46c",
            "bninception",
            "nasnet_4a1056",
            "darts",
            "peleenet",
            "hrnet_w18_small_v1",
            "channelnet",
            "simplepose_mobile_mobilenetv2b_w1_coco",
        ],
        224,
    ),
    **dict.fromkeys(["fastscnn_cityscapes", "lednet_cityscapes", "cgnet_cityscapes"], 256),
}


def uniform(*shape):
    return numpy.random.RandomState(0).uniform(-1, 1, shape).astype("float32")


def gradients(model, loss):
    model.cleargrads()
    loss.backward()
    norms = [0 if p.grad is None else numpy.linalg.norm(p.grad) for _, p in sorted(model.namedparams())]
    return {"loss": loss.array, "gradient norms": numpy.array(norms)}


def chainercv2_logits(name, share):
    from chainercv2.model_provider import get_model

    side = CHAINERCV2[name]
    model = get_model(name, **({"in_size": (side, side)} if "cityscapes" in name else {}))
    x = uniform(2 if side == 32 else 1, 3, side, side)
    with chainer.no_backprop_mode(), chainer.using_config("train", False):
        model(x)
        for link in model.links():
            if isinstance(link, chainer.links.BatchNormalization):
                link.avg_mean += numpy.random.uniform(-0.1, 0.1, link.avg_mean.shape)
                link.avg_var *= numpy.random.uniform(0.7, 1.3, link.avg_var.shape)
        share(model)
        y = model(x)
    results = {"logits": chainer.as_array(y[0] if isinstance(y, (tuple, list)) else y)}
    if side == 32:
        numpy.random.seed(1)
        results.update(gradients(model, F.softmax_cross_entropy(model(x), numpy.array([1, 7], "int32"))))
    return results


BOXES, LABELS = numpy.array([[10, 20, 70, 90], [40, 5, 95, 60]], "float32"), numpy.array([0, 2], "int32")


def chainercv_ssd(share):
    from chainercv.links.model.ssd import SSD300, multibox_loss

    model = SSD300(n_fg_class=3)
    share(model)
    locations, labels = model.coder.encode(BOXES * 3, LABELS)
    losses = multibox_loss(*model(uniform(1, 3, 300, 300)), locations[None], labels[None], 3)
    return gradients(model, sum(losses))


def chainercv_faster_rcnn(share):
    from chainercv.links.model.faster_rcnn import FasterRCNNTrainChain, FasterRCNNVGG16
    from chainercv.links.model.faster_rcnn.utils.proposal_target_creator import ProposalTargetCreator

    network = FasterRCNNVGG16(n_fg_class=3, anchor_scales=[2, 4], vgg_initialW=chainer.initializers.HeNormal())
    with network.head.init_scope():  # The 4096-wide layers would make a file of 500 MB.
        del network.head.fc6, network.head.fc7
        network.head.fc6, network.head.fc7 = chainer.links.Linear(25088, 32), chainer.links.Linear(32, 4096)
    model = FasterRCNNTrainChain(network, proposal_target_creator=ProposalTargetCreator(n_sample=8))
    share(model)
    return gradients(model, model(uniform(1, 3, 96, 112), BOXES[None], LABELS[None], numpy.ones(1, "float32")))


def chainerrl_agent(kind, share):
    """The task is to choose actions 0, 1 and 2 in turn, for a reward of 1."""
    import chainerrl
    from chainerrl.envs.abc import ABC

    env = ABC(size=3, deterministic=True)
    size = env.observation_space.low.size
    if kind == "CategoricalDQN":
        q = chainerrl.q_functions.DistributionalFCStateQFunctionWithDiscreteAction(size, 3, 11, -1, 2, 16, 1)
        chainerrl.links.to_factorized_noisy(q, sigma_scale=0.1)
    else:
        q = chainerrl.q_functions.FCStateQFunctionWithDiscreteAction(size, 3, 16, 1)
    share(q)
    explorer = chainerrl.explorers.ConstantEpsilonGreedy(0.5, lambda: numpy.random.randint(3))
    agent = getattr(chainerrl.agents, kind)(
        q, chainer.optimizers.Adam(1e-2).setup(q), chainerrl.replay_buffer.ReplayBuffer(1000), 0.9, explorer,
        replay_start_size=50, minibatch_size=16, target_update_interval=20,
    )  # fmt: skip
    for _ in range(250):
        observation, reward, done = env.reset(), 0, False
        while not done:
            observation, reward, done, _ = env.step(agent.act_and_train(observation, reward))
        agent.stop_episode_and_train(observation, reward, done)
    observation, done = env.reset(), False
    while not done:
        observation, reward, done, _ = env.step(agent.act(observation))
    assert reward == 1, "the agent has not learnt the task"
    return {"reward": numpy.array(reward)}


def chemistry_network(kind, share):
    """Learns the number of edges of random graphs."""
    from chainer_chemistry import models
    from chainer_chemistry.dataset.converters import concat_mols

    edges = numpy.triu(uniform(32, 6, 6) > 0.3, 1).astype("float32")
    edges += edges.transpose(0, 2, 1)
    counts = edges.sum((1, 2))[:, None] / 10
    if kind in ("GGNN", "RelGCN", "RelGAT", "MPNN"):
        edges = numpy.stack([edges, 0 * edges, 0 * edges, 0 * edges], 1)
    if kind == "RSGCN":
        edges /= 6
    atoms = (uniform(32, 6) * 3 + 5).astype("int32")
    predictor = models.GraphConvPredictor(getattr(models, kind)(out_dim=8), models.MLP(1, 8))
    predictor(atoms, edges)
    model = models.Regressor(predictor)
    share(model)
    iterator = chainer.iterators.SerialIterator(chainer.datasets.TupleDataset(atoms, edges, counts), 16)
    optimizer = chainer.optimizers.MomentumSGD(1e-3).setup(model)
    updater = chainer.training.StandardUpdater(iterator, optimizer, converter=concat_mols, device=-1)
    losses = []
    trainer = chainer.training.Trainer(updater, (6, "epoch"), out=".")
    trainer.extend(lambda trainer: losses.append(trainer.observation["main/loss"]))
    trainer.run()
    assert sum(losses[-2:]) < sum(losses[:2]), f"the loss has not fallen: {losses}"
    return {"losses": numpy.array(losses)}


CASES = {
    **{name: functools.partial(chainercv2_logits, name) for name in CHAINERCV2},
    "ssd": chainercv_ssd,
    "faster_rcnn": chainercv_faster_rcnn,
    **{kind: functools.partial(chainerrl_agent, kind) for kind in ("DQN", "DoubleDQN", "CategoricalDQN")},
    **{
        kind: functools.partial(chemistry_network, kind)
        for kind in ("NFP", "GGNN", "RSGCN", "RelGCN", "RelGAT", "GIN", "MPNN", "SchNet")
    },
}


def run(name, recording, folder):
    """The largest error of the case's results, in proportion to each array's largest value."""

    def share(model):
        weights = str(folder / f"{name}.weights.npz")
        if recording:
            chainer.serializers.save_npz(weights, model, compression=False)
        else:
            chainer.serializers.load_npz(weights, model)
        numpy.random.seed(0)
        random.seed(0)

    # The seeds differ, so that only the file can make the weights agree.
    numpy.random.seed(int(recording))
    results = CASES[name](share)
    if recording:
        numpy.savez(folder / f"{name}.npz", **results)
    with numpy.load(folder / f"{name}.npz") as expected:
        assert all(expected[key].shape == value.shape for key, value in results.items()), "the shapes differ"
        return numpy.max(
            [abs(value - expected[key]).max() / abs(expected[key]).max() for key, value in results.items()]
        )


def main(mode, folder, *names):
    folder, failed = pathlib.Path(folder), []
    folder.mkdir(exist_ok=True)
    for name in names or CASES:
        try:
            error = run(name, {"record": True, "check": False}[mode], folder)
        except Exception:
            traceback.print_exc()
            error = numpy.nan
        print(f"{name:40} {error:.1e}", flush=True)
        if not error <= TOLERANCE:
            failed.append(name)
    return f"Failed: {' '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
