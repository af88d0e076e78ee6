"""What this machine can do at best, as far as PyTorch shows it: limits.py [THREADS]. Each figure is the best of 20."""

import sys
import timeit
from collections.abc import Callable
from functools import partial

import torch


def seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=20))


def main() -> None:
    torch.set_num_threads(int(sys.argv[1]) if sys.argv[1:] else 2)
    weight, vector = torch.rand(1 << 17, 1024), torch.rand(1024)
    read = min(seconds(weight.sum), seconds(lambda: weight @ vector))
    print(f"reading memory: {weight.nbytes / read / 1e9:.1f} GB/s")
    dtypes = [torch.float32]
    # Without oneDNN's bf16, these products would take many minutes.
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        dtypes.append(torch.bfloat16)
    for dtype in dtypes:
        square, product = torch.rand(2, 2048, 2048, dtype=dtype)
        multiply = seconds(partial(torch.mm, square, square, out=product))
        print(f"a large matrix product in {dtype}: {2 * 2048**3 / multiply / 1e9:.0f} GFLOP/s")
    heads, copy = torch.rand(2, 32, 2048, 128)
    print(f"copying RoPE's tensor into mapped memory: {seconds(lambda: copy.copy_(heads)) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
