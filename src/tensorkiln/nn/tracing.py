"""A module's calls as a `torch.fx` graph. A child that cannot be traced stays whole."""

from __future__ import annotations

import builtins
import copy
import inspect
import itertools
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch.nn import Module
from torch.utils import _pytree as pytree

from tensorkiln.errors import InputError, ModelError

Parameter = inspect.Parameter

_LIBRARIES = {"torch", "tensorkiln", *sys.stdlib_module_names}

# From each augmented assignment, such as +=, to its plain operator.
AUGMENTED = {
    getattr(operator, f"__i{name}__"): getattr(operator, f"__{name}__")
    for name in (
        *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
        *("and", "or", "xor", "lshift", "rshift"),
    )
}


class UntraceableError(ModelError):
    """`path` names the innermost module whose `forward` failed. The root's is empty."""

    def __init__(self, path: str, module: Module, cause: Exception) -> None:
        frames = traceback.extract_tb(cause.__traceback__)
        own = [frame for frame in frames if frame.name == "forward"]
        own = [frame for frame in own if not frame.filename.endswith("_symbolic_trace.py")]
        place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        reason = str(cause).partition("\n")[0].rstrip(".")
        super().__init__(f"{path or type(module).__name__} cannot be traced{place}: {reason}")
        self.path = path


def is_primitive(module: Module) -> bool:
    home = type(module).__module__
    built_in = home.startswith(("torch.nn", "torch.ao.nn", "tensorkiln.nn"))
    return built_in and type(module) is not torch.nn.Sequential


def trace(
    module: Module, example: Mapping[str, Any] | None = None
) -> tuple[fx.GraphModule, list[UntraceableError]]:
    """The graph, which shares the module's tensors, and why each whole child is so.

    An argument of `forward` is an input of the graph if it holds tensors in `example`, or, with
    no example, if it has no default. The others keep their values.
    """
    failures: list[UntraceableError] = []
    while True:
        # Tracing leaves proxies in whatever attributes `forward` sets.
        tensors = itertools.chain(module.parameters(), module.buffers())
        root = copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})
        try:
            with _answering_isinstance():
                graph = _Tracer(example, {failure.path for failure in failures}).trace(root)
            break
        except UntraceableError as failure:
            if not failure.path:
                raise
            failures.append(failure)
    graph.output_node().type = None
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
    traced = fx.GraphModule(root, graph, type(module).__name__)
    # A pickle names its tracer, which could not be made again without arguments.
    traced.graph._tracer_cls = traced._tracer_cls = None
    modes = {path: each.training for path, each in module.named_modules(remove_duplicate=False)}
    for path, each in traced.named_modules():
        each.training = modes[path]
    for node in graph.find_nodes(op="get_attr"):
        owner, _, name = node.target.rpartition(".")
        if name == "training":
            name = attach(traced.get_submodule(owner), "mode", TrainingMode())
            node.op, node.target = "call_module", f"{owner}.{name}".lstrip(".")
    traced.recompile()
    return traced, failures


class TrainingMode(Module):
    """Its parent's `training`. Read as an attribute, that would become a constant in a pickle."""

    def forward(self) -> bool:
        return self.training


def attach(parent: Module, name: str, child: Module) -> str:
    while hasattr(parent, name):
        name += "_"
    parent.add_module(name, child.train(parent.training))
    return name


def require_fixed(given: Any, fixed: Any, name: str) -> None:
    if isinstance(given, Tensor) or given != fixed:
        raise InputError(
            f"the module was prepared with {name}={fixed!r}", "Give an example of this call."
        )


def require_tensor(given: Any) -> None:
    if not isinstance(given, Tensor):
        raise ModelError(
            f"the module tests the type of a {type(given).__name__}, which tracing took for a "
            "tensor",
            "Give an example, or leave that test out.",
        )


class _Proxy(fx.Proxy):
    """PyTorch's own traces `x += y` as `x = x + y`, which other names of `x` would not see."""

    # Its type, where the example shows it.
    _kind: type | None = None

    def __getattr__(self, name: str) -> _Attribute:
        return _Attribute(self, name)


class _Attribute(fx.proxy.Attribute, _Proxy):
    pass


def _recording(function: Callable[[Any, Any], Any]) -> Callable[[_Proxy, Any], Any]:
    return lambda x, y: x.tracer.create_proxy("call_function", function, (x, y), {})


for _function in AUGMENTED:
    setattr(_Proxy, f"__{_function.__name__}__", _recording(_function))


@contextmanager
def _answering_isinstance() -> Iterator[None]:
    """The user's code is told that a proxy is a tensor, and the graph checks that it is one."""
    original = builtins.isinstance

    def answer(value: Any, kinds: Any) -> bool:
        if not original(value, _Proxy):
            return original(value, kinds)
        asking = sys._getframe(1)
        is_pytorch = asking.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES
        if is_pytorch and asking.f_code is not torch.is_tensor.__code__:
            return original(value, kinds)
        if original(value, kinds):
            return True
        if value._kind is None:
            check = value.tracer.create_proxy("call_function", require_tensor, (value,), {})
            check.node.meta["is_wrapped"] = True
        return issubclass(value._kind or Tensor, kinds)

    with mock.patch.object(builtins, "isinstance", answer):
        yield


def _attributes(module: Module) -> dict[str, Any]:
    return {**vars(module), **module._buffers}


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) in (int, float, str) and old == new)


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, example: Mapping[str, Any] | None, whole: set[str]) -> None:
        super().__init__()
        self._example, self._whole = example, whole

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        return is_primitive(m) or module_qualified_name in self._whole

    def call_module(
        self, m: Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        path = self.path_of_module(m)
        if self.is_leaf_module(m, path):
            return super().call_module(m, forward, args, kwargs)
        with self._inside(m, path):
            return super().call_module(m, forward, args, kwargs)

    def create_args_for_root(
        self, root_fn: Callable[..., Any], is_module: bool, concrete_args: Any = None
    ) -> tuple[Callable[..., Any], list[Any]]:
        def call() -> Any:
            with self._inside(self.root, ""):
                signature = inspect.signature(self.root.forward)
                bound = signature.bind_partial()
                for name, parameter in signature.parameters.items():
                    bound.arguments[name] = self._argument(parameter)
                return root_fn(self.root, *bound.args, **bound.kwargs)

        return call, []

    def _argument(self, parameter: Parameter) -> Any:
        name, example = parameter.name, self._example or {}
        if parameter.kind is Parameter.VAR_KEYWORD:
            return {key: self._input(key, value) for key, value in example.get(name, {}).items()}
        if parameter.kind is Parameter.VAR_POSITIONAL:
            if self._example is None:
                raise TypeError(f"only an example can say how many *{name} are")
            return [self._input(f"{name}{n}", x) for n, x in enumerate(example.get(name, ()))]
        defaults = () if parameter.default is Parameter.empty else (parameter.default,)
        return self._input(name, example.get(name, parameter.default), *defaults)

    def _input(self, name: str, value: Any, *default: Any) -> Any:
        proxy: Any = self.create_proxy("placeholder", name, default, {})
        proxy._kind = None if value is Parameter.empty else type(value)
        if value is Parameter.empty or pytree.tree_any(torch.is_tensor, value):
            return proxy
        check = self.create_proxy("call_function", require_fixed, (proxy, value, name), {})
        check.node.meta["is_wrapped"] = True
        return value

    @contextmanager
    def _inside(self, module: Module, path: str) -> Iterator[None]:
        """The graph reads `training` as it runs, so that `train()` and `eval()` keep working."""
        mode: Any = self.create_proxy("get_attr", f"{path}.training".lstrip("."), (), {})
        before, module.training = module.training, mode
        attributes = _attributes(module)
        try:
            yield
            for name, value in _attributes(module).items():
                if not _is_same(attributes.get(name, value), value):
                    raise TypeError(f"it assigns to self.{name}, which a graph cannot do")
        except UntraceableError:
            raise
        except Exception as error:  # The user's code may raise anything when it meets a proxy.
            raise UntraceableError(path, module, error) from None
        finally:
            module.training = before
