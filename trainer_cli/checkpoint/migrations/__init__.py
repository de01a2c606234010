"""Conversions of earlier format versions. They are applied on reading, and no stored file is ever modified.

A module named `vN_*` converts version N to version N + 1, and a reader applies them in order.
"""
