"""Filters: codecs that turn an array into another array.

In these modules, a *code* is the number that a filter stores in place of a value, such as the integer that a
float is packed into. The dtype characters `"gG"`, which several filters refuse, are NumPy's long double and
its complex form, whose layout differs between platforms.
"""
