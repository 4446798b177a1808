"""From pixel values to what a model was trained on."""

from argparse import Namespace
from dataclasses import dataclass

import numpy as np

from kquant.core import KQuantError


@dataclass(frozen=True)
class Preprocessing:
    """`(pixels - mean) / std`, after reversing the channels if `bgr`."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False

    @staticmethod
    def stated(arguments: Namespace) -> "Preprocessing | None":
        """What the flags ask for; None if they say nothing."""
        if not (arguments.mean or arguments.std or arguments.bgr):
            return PRESETS.get(arguments.preprocess)
        if arguments.preprocess:
            raise KQuantError("Pass either --preprocess, or --mean, --std and --bgr, but not both.")
        if 0 in (arguments.std or ()):
            raise KQuantError("--std holds a zero, and the pixels are divided by it. Correct it.")
        return Preprocessing(
            tuple(arguments.mean or [0]), tuple(arguments.std or [1]), arguments.bgr
        )

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        if not {len(self.mean), len(self.std)} <= {1, pixels.shape[-1]}:
            raise KQuantError(
                f"The data has {pixels.shape[-1]} channels, and the preprocessing is for "
                f"{max(len(self.mean), len(self.std))}. Pass a --mean and a --std that fit."
            )
        pixels = pixels[..., ::-1] if self.bgr else pixels
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        return (pixels.astype(np.float32) - mean) / std


PRESETS = {
    "raw": Preprocessing(),
    "unit": Preprocessing(std=(255.0,)),
    "tf": Preprocessing((127.5,), (127.5,)),
    "torch": Preprocessing((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "caffe": Preprocessing((103.939, 116.779, 123.68), bgr=True),
}
"""The last three are the modes of `keras.applications`."""
