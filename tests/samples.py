"""Small files of each kind that users bring."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

COLOURS = {"blue": (20, 40, 220), "red": (220, 40, 20)}


def orchard(rows=120):
    """The fruit follows from the weight, and the price from the weight and the field."""
    generator = np.random.default_rng(0)
    kind = generator.integers(3, size=rows)
    weight = (900 + 400 * kind + generator.normal(0, 40, rows)).round(1)
    field = generator.choice(["north", "south", "Çà et là"], rows)
    frame = pd.DataFrame(
        {
            "id": np.arange(rows) + 1,
            "weight g": weight,
            "seeds": generator.integers(900, 5000, rows),
            "field": field,
            "ripe": generator.random(rows) > 0.5,
            "picked": pd.to_datetime("2023-01-01") + pd.to_timedelta(generator.integers(500, size=rows), "D"),
            "remark": [f"tree {index} looked fine, mostly" for index in range(rows)],
            "price": (5000 + 2 * weight + 300 * (field == "north")).round(2),
            "fruit": np.array(["apple", "pear", "quince"])[kind],
        }
    )
    frame.loc[[3, 40], "weight g"] = np.nan
    frame.loc[7, "field"] = np.nan
    return frame


def write_images(root, count=12, colours=COLOURS):
    generator = np.random.default_rng(0)
    for name, colour in colours.items():
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            pixels = np.clip(colour + generator.normal(0, 20, (20 + index, 30, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(Path(root, name, f"{index:02}.{('png', 'JPG', 'bmp')[index % 3]}"))
    return root
