"""Construction of ONNX nodes with nested function calls."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from trainer_cli.utils.extras import import_optional


class NodeBuilder:
    """`builder.Add(x, 1.0)` appends a node and returns its output's name. Inputs other than names become constants.

    All generated names start with `prefix`.
    """

    def __init__(self, prefix: str) -> None:
        self.onnx = import_optional("onnx", "ONNX export")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._unique_names = (f"{prefix}{index}" for index in itertools.count())

    def __getattr__(self, operator: str) -> Callable[..., str]:
        def add_node(*inputs: Any, output: str | None = None, name: str | None = None, **attributes: Any) -> str:
            input_names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
            output = output or next(self._unique_names)
            name = name or next(self._unique_names)
            self.nodes.append(self.onnx.helper.make_node(operator, input_names, [output], name, **attributes))
            return output

        return add_node

    def add_constant(self, value: Any) -> str:
        """Add a number or an array as an initializer, and return its name."""
        array = np.asarray(value)
        if array.dtype.kind == "U":
            array = array.astype(object)
        name = next(self._unique_names)
        self.constants.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    def add_cast(self, value: str, dtype: str) -> str:
        """Cast `value` to the `TensorProto` type named `dtype`."""
        return self.Cast(value, to=getattr(self.onnx.TensorProto, dtype))

    def match_number(self, strings: str, build_pattern: Callable[[list[int]], str], numbers: list[int]) -> str:
        """Add nodes that map each of `strings` to the element of `numbers` whose pattern it matches, or to 0.

        `build_pattern` returns a regular expression that matches any of the given numbers. One is built for each bit,
        from the numbers that have that bit set, so 1,000 categories need ten. Unlike ONNX's string normalization,
        a regular expression can ignore letter case without depending on the system's locales.
        """
        result = self.Mul(self.add_cast(self.RegexFullMatch(strings, pattern=""), "INT64"), 0)
        for bit_index in range(max(numbers, default=0).bit_length()):
            bit = 1 << bit_index
            numbers_with_bit = [number for number in numbers if number & bit]
            if numbers_with_bit:
                is_match = self.RegexFullMatch(strings, pattern=build_pattern(numbers_with_bit))
                result = self.Add(result, self.Mul(self.add_cast(is_match, "INT64"), bit))
        return result

    def add_assertion(self, condition: str, message: str) -> str:
        """Return zeros, or fail at run time with `message` where `condition` is false.

        ONNX has no assertion, so this is an out-of-bounds Gather, whose node name appears in the runtime's error.
        """
        return self.Gather(np.zeros(1, np.int64), self.add_cast(self.Not(condition), "INT64"), name=message)
