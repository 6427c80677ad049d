"""`quantize_params`, `quantize_fn` and `requantize`: any JAX function in 8 bits.

A function is traced to a jaxpr, with floats in the place of its 8-bit weights. What it does to a
weight before multiplying it is not run, but noted in a `View`. `uses.py` walks the jaxpr to find
the products that views reach, and `interpreter.py` runs it with those products in 8 bits.
In training a weight stays a float array, and `floats.py` quantises it at each product.
"""
