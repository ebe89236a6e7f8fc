"""Usage: save.py FILE BYTES. Saves the weights and biases of a stack of layers."""

import io
import sys

import torch

WIDTH: int = 1024


def main(path: str, size_bytes: int) -> None:
    torch.manual_seed(0)
    state: dict[str, torch.Tensor] = {}
    for layer in range(size_bytes // (4 * WIDTH * WIDTH)):
        state[f"{layer}.weight"] = torch.rand(WIDTH, WIDTH)
        state[f"{layer}.bias"] = torch.rand(WIDTH)
    torch.save(torch.zeros(1), io.BytesIO())  # the first call imports modules
    print("saving", flush=True)
    torch.save(state, path)
    print("saved", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
