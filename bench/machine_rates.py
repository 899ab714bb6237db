"""Measures the machine's peak memory bandwidth and sgemm rate.

usage: machine_rates.py THREADS STEPS MATMULS_PER_STEP
"""

import ctypes
import itertools
import os
import statistics
import sys
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

# A linear layer's forward and backward matmuls: whether a and b are transposed, and then M, N and K.
TOKENS, HIDDEN, INTERMEDIATE = 1024, 576, 1536
MATMULS = [
    (b"N", b"T", TOKENS, INTERMEDIATE, HIDDEN),
    (b"N", b"N", TOKENS, HIDDEN, INTERMEDIATE),
    (b"T", b"N", INTERMEDIATE, HIDDEN, TOKENS),
]
MATMUL_FLOPS = 2 * TOKENS * HIDDEN * INTERMEDIATE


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


def run_sgemm(threads: int, steps: int, matmuls: int) -> None:
    """Uses oneDNN, as zrun does. The threads take matmuls from one queue, so none waits for another."""
    sgemm = ctypes.CDLL(str(Path(os.environ["CONDA_PREFIX"]) / "lib" / "libdnnl.so")).dnnl_sgemm
    size, matrix = ctypes.c_int64, (ctypes.c_void_p, ctypes.c_int64)
    scale, flag = ctypes.c_float, ctypes.c_char
    sgemm.argtypes = [flag, flag, size, size, size, scale, *matrix, *matrix, scale, *matrix]
    operands = np.random.default_rng(0).standard_normal((threads, 3, TOKENS * INTERMEDIATE), np.float32)
    order, finished = itertools.count(), itertools.count(1)

    def multiply(thread: int) -> None:
        a, b, out = (operand.ctypes.data for operand in operands[thread])
        while (index := next(order)) < steps * matmuls:
            transpose_a, transpose_b, rows, columns, depth = MATMULS[index % len(MATMULS)]
            a_stride = rows if transpose_a == b"T" else depth
            b_stride = depth if transpose_b == b"T" else columns
            if sgemm(
                transpose_a, transpose_b, rows, columns, depth, 1, a, a_stride, b, b_stride, 0, out, columns
            ):
                sys.exit("sgemm failed")
            if (done := next(finished)) % matmuls == 0:
                print(f"step {done // matmuls}", file=sys.stderr, flush=True)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(multiply, range(threads)))


if __name__ == "__main__":
    run_sgemm(*map(int, sys.argv[1:]))
