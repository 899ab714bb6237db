"""What the machine can do at best. As a program, it runs sgemm in steps: THREADS STEPS PRODUCTS_IN_A_STEP."""

import ctypes
import itertools
import os
import statistics
import sys
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

# A layer's forward product and its gradients: whether a and b are transposed, and rows, columns and depth.
ROWS, WIDTH, MLP_WIDTH = 1024, 576, 1536
PRODUCTS = [
    (b"N", b"T", ROWS, MLP_WIDTH, WIDTH),
    (b"N", b"N", ROWS, WIDTH, MLP_WIDTH),
    (b"T", b"N", MLP_WIDTH, WIDTH, ROWS),
]
PRODUCT_FLOPS = 2 * ROWS * WIDTH * MLP_WIDTH


def memory_bandwidth() -> float:
    """Bytes read and written in a second by one thread, in the quickest of three simple loops."""
    first, second = np.ones((2, 1 << 26), np.float32)
    loops = [
        (2, lambda: np.copyto(first, second)),
        (2, lambda: np.negative(first, out=first)),
        (3, lambda: np.add(first, second, out=first)),
    ]
    return max(
        float(passes * first.nbytes / statistics.median(timeit.repeat(loop, number=1, repeat=7)))
        for passes, loop in loops
    )


def run_sgemm(threads: int, steps: int, products: int) -> None:
    """With the library that zrun uses. The threads share the products, so none waits for another."""
    sgemm = ctypes.CDLL(str(Path(os.environ["CONDA_PREFIX"]) / "lib" / "libdnnl.so")).dnnl_sgemm
    size, matrix = ctypes.c_int64, (ctypes.c_void_p, ctypes.c_int64)
    scale, flag = ctypes.c_float, ctypes.c_char
    sgemm.argtypes = [flag, flag, size, size, size, scale, *matrix, *matrix, scale, *matrix]
    operands = np.random.default_rng(0).standard_normal((threads, 3, ROWS * MLP_WIDTH), np.float32)
    order, finished = itertools.count(), itertools.count(1)

    def multiply(thread: int) -> None:
        a, b, out = (operand.ctypes.data for operand in operands[thread])
        while (index := next(order)) < steps * products:
            turn_a, turn_b, rows, columns, depth = PRODUCTS[index % len(PRODUCTS)]
            a_stride = rows if turn_a == b"T" else depth
            b_stride = depth if turn_b == b"T" else columns
            if sgemm(turn_a, turn_b, rows, columns, depth, 1, a, a_stride, b, b_stride, 0, out, columns):
                sys.exit("sgemm failed")
            if (done := next(finished)) % products == 0:
                print(f"step {done // products}", file=sys.stderr, flush=True)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(multiply, range(threads)))


if __name__ == "__main__":
    run_sgemm(*map(int, sys.argv[1:]))
