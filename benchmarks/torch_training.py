"""A workload's training step in PyTorch, with the settings that make it fastest."""

import contextlib

import torch

from benchmarks import torch_models
from benchmarks.workloads import LEARNING_RATES

STEPS_BEFORE_CAPTURE = 3


class Training:
    """The twin of `dynchain_training.Training`. A captured graph reads the batch where it lies, with no copy."""

    def __init__(self, workload, mode, device):
        torch.manual_seed(0)
        self.on_gpu, self.precision, self.graphed = device >= 0, workload.precision, "graph" in mode
        self.device = torch.device("cuda", device) if self.on_gpu else torch.device("cpu")
        if self.on_gpu:
            torch.cuda.set_device(self.device)
        self.model = getattr(torch_models, workload.model)(**workload.sizes).to(self.device)
        x, t = (torch.from_numpy(array).to(self.device) for array in workload.batch())
        if getattr(self.model, "time_major", False):
            x, t = x.T.contiguous(), t.view(x.shape).T.flatten()
        # Only tensor cores gain from channels-last.
        if x.ndim == 4 and self.precision != "float32":
            self.model.to(memory_format=torch.channels_last)
            x = x.contiguous(memory_format=torch.channels_last)
        self.batch = x if x.is_floating_point() else x.long(), t.long()
        rate, parameters = LEARNING_RATES[workload.optimizer], self.model.parameters()
        if workload.optimizer == "adam":
            self.optimizer = torch.optim.Adam(parameters, rate, fused=True, capturable=self.graphed)
        else:
            self.optimizer = torch.optim.SGD(parameters, rate, momentum=0.9, fused=True)
        self.forward = torch.compile(self.loss) if "compile" in mode else self.loss
        self.graph, self.steps = None, 0

    @contextlib.contextmanager
    def settings(self, tune=True):
        torch.backends.cudnn.benchmark = tune
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self.precision != "float32"
        if not self.graphed:
            yield
            return
        # Capture, and the steps that prepare it, need a stream other than the default one.
        self.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            yield

    def loss(self, x, t):
        return torch.nn.functional.cross_entropy(self.model(x), t)

    def backward(self, x, t):
        self.optimizer.zero_grad()
        with (
            torch.autocast(self.device.type, torch.bfloat16)
            if self.precision == "bfloat16"
            else contextlib.nullcontext()
        ):
            loss = self.forward(x, t)
        loss.backward()
        return loss.detach()

    def update(self):
        loss = self.backward(*self.batch)
        self.optimizer.step()
        return loss

    def step(self):
        self.steps += 1
        if not self.graphed or self.steps <= STEPS_BEFORE_CAPTURE:
            return self.update()
        if self.graph is None:
            self.optimizer.zero_grad()
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream()):
                self.graph_loss = self.update()
        self.graph.replay()
        return self.graph_loss

    def wait(self):
        if self.on_gpu:
            torch.cuda.synchronize()

    def release_cached_memory(self):
        if self.on_gpu:
            torch.cuda.empty_cache()

    def peak_bytes(self, work):
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated()
