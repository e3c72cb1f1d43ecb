"""Run with Chainer 7.8.1's Python: records the results of model_cases.py, and files that Chainer saved."""

import json
import pathlib

import chainer
import model_cases as cases
import numpy

data = pathlib.Path(__file__).parents[1] / "data"
files = data / "saved_by_chainer"
files.mkdir(exist_ok=True)

results = {"initializers": cases.initial_values(chainer)}
results.update({case: cases.optimize(chainer, case) for case in cases.OPTIMIZERS})
results.update({case: cases.run_link_hook(chainer, case) for case in cases.LINK_HOOKS})

numpy.random.seed(0)
optimizer = chainer.optimizers.Adam(0.1).setup(cases.saved_model(chainer))
cases.train_saved_model(chainer, optimizer, 2)
for name, obj in [("model", optimizer.target), ("adam", optimizer)]:
    chainer.serializers.save_npz(files / f"{name}.npz", obj)
    chainer.serializers.save_hdf5(files / f"{name}.h5", obj)
cases.train_saved_model(chainer, optimizer, 2)
results["resumed"] = {path: param.array for path, param in optimizer.target.namedparams(False)}

lines = ",\n".join(
    f"{json.dumps(case)}: {json.dumps({key: [str(x.dtype), x.tolist()] for key, x in sorted(arrays.items())})}"
    for case, arrays in results.items()
)
(data / "model_cases.json").write_text(f"{{\n{lines}\n}}\n")
