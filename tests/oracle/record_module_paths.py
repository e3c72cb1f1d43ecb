"""Run with Chainer 7.8.1's Python: records the module in which Chainer defines each exported function and class."""

import importlib
import json
import pathlib

PACKAGES = """chainer chainer.backend chainer.dataset chainer.dataset.tabular chainer.datasets chainer.distributions
chainer.function_hooks chainer.functions chainer.initializers chainer.iterators chainer.link_hooks chainer.links
chainer.optimizer_hooks chainer.optimizers chainer.serializers chainer.training chainer.training.extensions
chainer.training.triggers chainer.training.updaters chainer.utils"""

paths = {}
for package in PACKAGES.split():
    for name, value in vars(importlib.import_module(package)).items():
        module = getattr(value, "__module__", "")
        public = name[0] != "_" and module.startswith("chainer.") and "._" not in module
        if public and getattr(value, "__name__", None) == name:
            paths.setdefault(module[len("chainer.") :], {}).setdefault(name, package[len("chainer.") :])

lines = ",\n".join(f"{json.dumps(path)}: {json.dumps(paths[path], sort_keys=True)}" for path in sorted(paths))
(pathlib.Path(__file__).parents[1] / "data" / "module_paths.json").write_text(f"{{\n{lines}\n}}\n")
