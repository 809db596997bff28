"""An interpreter of the loop IR, which refuses any access out of bounds."""

import itertools
import math

import numpy as np

from tensorkiln import te
from tensorkiln.loops import statements as ir
from tensorkiln.te import semantics
from tensorkiln.te.expr import Apply, Const, Load, Reduce, Sum, Var


class Interpreter:
    def __init__(self, memory, sizes=None):
        self.memory, self.variables = memory, dict(sizes or {})
        self.reads = 0

    def run(self, block):
        for statement in block:
            match statement:
                case ir.Let(variable, value) | ir.Assign(variable, value):
                    self.variables[variable] = self.lanes(value, variable.lanes)
                case ir.Store(target, value):
                    self.store(target, value)
                case ir.For(axis, body):
                    for _ in self.points([axis]):
                        self.run(body)
                case ir.If(condition, then, otherwise):
                    self.run(then if self(condition) else otherwise)
                case ir.Nest(axes, target, value):
                    for _ in self.points(axes):
                        self.store(target, value)
                case _:
                    raise TypeError(statement)

    def points(self, axes):
        ranges = [range(self(te.as_index(axis.extent))) for axis in axes]
        for point in itertools.product(*ranges):
            self.variables.update(zip(axes, point, strict=True))
            yield

    def place(self, element, count=1):
        array, first = self.memory[element.tensor], int(self(element.args[0]))
        assert 0 <= first <= len(array) - count, f"{element} at {first}"
        return array[first : first + count]

    def store(self, target, value):
        element, count = (target, 1) if isinstance(target, Load) else target.args
        count = int(self(te.as_index(count)))
        self.place(element, count)[:] = np.ravel(self.lanes(value, target.lanes))[:count]

    def lanes(self, expr, lanes):
        return self(expr) if lanes == 1 else np.broadcast_to(self(expr), lanes)

    def __call__(self, expr):
        match expr:
            case Const():
                return np.asarray(expr.value, expr.dtype.numpy)
            case Var():
                return np.asarray(self.variables[expr], expr.dtype.numpy)
            case Sum():
                return np.asarray(sum(k * math.prod(map(self, atoms)) for atoms, k in expr.terms))
            case Load():
                self.reads += 1
                return np.asarray(self.place(expr)[0])
            case Reduce():
                total = self(expr.initial)
                for _ in self.points(expr.axes):
                    total = semantics.perform(expr.op, [total, self(expr.body)], expr.dtype)
                return total
            case Apply(op="load"):
                self.reads += 1
                elements = self.place(expr.args[0], int(self(expr.args[1])))
                return np.pad(elements, (0, expr.lanes - len(elements)))
            case Apply(op="pack"):
                return np.array([self(arg) for arg in expr.args])
            case Apply(op="lane"):
                return np.asarray(self.lanes(expr.args[0], expr.args[0].lanes)[self(expr.args[1])])
            case Apply(op="where", lanes=1):
                return self(expr.args[1 if self(expr.args[0]) else 2])
            case Apply(op="where") if expr.args[0].lanes == 1:
                return self.lanes(expr.args[1 if self(expr.args[0]) else 2], expr.lanes)
        return semantics.perform(expr.op, [self(arg) for arg in expr.args], expr.dtype)
