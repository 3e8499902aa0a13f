import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def table():
    """Rows to fit on and other rows to ask about, each with a value to predict."""
    random = np.random.default_rng(0)
    rows = random.normal(5, 3, (1400, 5))
    values = rows @ [1, -2, 0.5, 0, 1] + np.sin(rows[:, 3]) + random.normal(0, 1, len(rows))
    return rows[:400], values[:400], rows[400:], values[400:]


@pytest.fixture(scope="session")
def customers():
    random, count = np.random.default_rng(1), 500
    frame = pd.DataFrame(
        {
            "id": [f"c{at}" for at in range(count)],
            "age": random.integers(18, 80, count).astype(float),
            "income": random.lognormal(10, 1, count),
            "city": random.choice(["Oslo", "São Paulo", "Lima", None], count),
            "class": random.choice([1, 2, 3], count),
        }
    )
    stays = (frame.age > 45) ^ (frame.city == "Lima") ^ (random.random(count) < 0.1)
    frame.loc[::11, "age"] = np.nan
    # Before pandas 3, None would stay in the column, as a value that is not NaN.
    frame.loc[frame.city.isna(), "city"] = np.nan
    return frame, np.where(stays, "stays", "leaves")
