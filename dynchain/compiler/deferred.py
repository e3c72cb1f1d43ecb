"""Under a memory limit, a call whose Python has to run cannot launch its work as it goes.

So the Python runs once, with all its effects, while the GPU work is recorded on addresses with no memory behind them.
That work is then made to fit, and launched.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from dynchain.backends.cuda.runtime import reserved
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime
from dynchain.backends.ir.recorder import scope
from dynchain.compiler import cupy_work
from dynchain.compiler.executable import Executable
from dynchain.compiler.guards.trace import Trace, Watch
from dynchain.compiler.severed import Severed
from dynchain.compiler.tape import Tape
from dynchain.compiler.trees import array_of, flatten
from dynchain.configuration import config
from dynchain.core.parameter import Parameter
from dynchain.core.thread_state import state
from dynchain.core.variable import wrap
from dynchain.utils._dtypes import Array


class _Uploads:
    """Stands for a `CupyWork`. What comes from the host, or from CuPy's generator, waits for no recorded work."""

    serves_libraries = True

    def may_fuse_at(self, site: Any) -> bool:
        """A call that turned out to be no ufunc's could not be made again."""
        return False

    def upload(self, value: Any, dtype: Any) -> Array:
        with scope.aside():
            return runtime.xp.asarray(numpy.array(value, dtype, order="C"))

    def draw(self, generator: Any, method: Callable[..., Array], args: Any, kwargs: Any) -> Array:
        with scope.aside():
            return method(generator, *args, **kwargs)


@contextlib.contextmanager
def _noting(tape: Tape) -> Iterator[dict[int, Parameter]]:
    """Gives the parameters that the block uses, and has first values and uploads made at once."""
    earlier, state.tape, tape.parameters, scope.initialising = state.tape, tape, {}, scope.aside
    try:
        with cupy_work.serving(_Uploads()):
            yield tape.parameters
    finally:
        state.tape, tape.parameters, scope.initialising = earlier, None, contextlib.nullcontext


def run(function: Callable[..., Any], limit: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`. If it cannot be made to fit, it takes the least that it can, and then raises."""
    tape, executable = state.tape or Tape(Watch(Trace())), Executable(config.cudnn_deterministic)
    flatten((args, kwargs), arguments := list[Any](), [])
    tracer, failure, learners = sys.gettrace(), None, list[Parameter]()
    try:
        with executable.recording(saves_memory=True) as is_new, _noting(tape) as parameters:
            try:
                result = function(*args, **kwargs)
            except Exception as error:  # As after an eager call, what came before it has happened.
                failure = error
            sys.settrace(None)
            if tape.ran_backward:
                sever(tape)
            if tape.counters:  # Gradients that have been used can lie where the activations did.
                learners = [x for x in parameters.values() if _has_new_gradient(x, is_new)]
                executable.keep([array_of(x._grad_var) for x in learners])
                for each in learners:
                    each._grad_var = None
        kept = executable.build(limit=limit, besides=sum(array_of(x).nbytes for x in arguments), insists=False)
        executable.launch()
        runtime.stream().synchronize()  # The graph's own arrays are about to go.
        for each, gradient in zip(learners, kept):
            each._grad_var = wrap(gradient)
    except BaseException:
        tape.take_back()
        raise
    finally:
        reserved.give_memory_to_survivors()
        sys.settrace(tracer)
    if failure is not None:
        if "captur" in str(failure).lower():
            failure.add_note("Under a memory limit, a step cannot wait for the GPU. Read its results outside it.")
        raise failure
    if executable.excess is not None:
        executable.excess.add_note("This call has been made all the same, in that much.")
        raise executable.excess
    return result


def _has_new_gradient(parameter: Parameter, is_new: Callable[[Array], bool]) -> bool:
    gradient = array_of(parameter._grad_var)
    return gradient is not None and on_gpu(gradient) and is_new(gradient)


def sever(tape: Tape) -> None:
    """What the graph has retained would have to be stored. A replay's results have no graph either."""
    nodes = [reference() for function in tape.nodes for reference in function.outputs or ()]
    results = [x for node in nodes if node is not None and (x := node.get_variable_or_none()) is not None]
    Severed(dict(enumerate(results))).connect(results)
