"""cuDNN's attention, computed by NumPy in float64, for programs that are replayed with no GPU."""

import numpy

from dynchain.backends.cudnn import _attention
from tests.host import runner


def stand_in_for_cudnn(mocker):
    def attend(problem, addresses):
        (q, k, v), names = problem.shapes, {uid: name for name, uid in _attention._UIDS.items()}
        y = (*q[:3], v[3])
        shapes = {"q": q, "k": k, "v": v, "y": y, "gy": y, "gq": q, "gk": k, "gv": v, "bias": problem.bias_shape}
        strides = {name: _attention.dense_strides(shapes[name], (0, 2, 1, 3), 2) for name in ("y", "gq", "gk", "gv")}
        strides |= dict(zip(["q", "k", "v", "y", "gy"], problem.strides))
        strides |= dict(zip(["gq", "gk", "gv"], problem.gradient_strides))
        arrays = {
            names[uid]: runner._array_at(at, shapes[names[uid]], problem.dtype, None, strides.get(names[uid]))
            for uid, at in addresses.items()
            if names[uid] != "stats"
        }
        assert all(step > 0 for steps in strides.values() for step in steps)
        x = {name: array.astype(float) for name, array in arrays.items()}
        x |= {name: x[name].repeat(q[1] // k[1], 1) for name in "kv"}
        weights = numpy.exp(problem.scale * x["q"] @ x["k"].mT + x.get("bias", 0))
        weights /= weights.sum(-1, keepdims=True)
        if "gy" not in x:
            arrays["y"][...] = weights @ x["v"]
            return
        gs = problem.scale * weights * (x["gy"] @ x["v"].mT - (x["gy"] * x["y"]).sum(-1, keepdims=True))
        arrays["gq"][...] = gs @ x["k"]
        for name, each in ("gk", gs.mT @ x["q"]), ("gv", weights.mT @ x["gy"]):
            arrays[name][...] = each.reshape(*k[:2], -1, *each.shape[2:]).sum(2)

    mocker.patch.multiple(_attention, _declines=lambda *problem: None, _plan=lambda problem: (problem, 0))
    mocker.patch.object(_attention, "_launch", lambda *arguments: runner.run_or_defer(attend, *arguments[:2]))
    mocker.patch("dynchain.compiler.passes.attention.cudnn").unavailable_reason.return_value = None
    mocker.patch("dynchain.backends.cuda.runtime.blas.config", use_cudnn="auto", allow_tf32=False)
