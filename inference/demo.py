"""Fit a four-hospital trial without pooling it, and compare with each hospital fitting alone."""

import pandas as pd

import pyrofed
from models import pancreatitis


def treatment_effect(posterior: pyrofed.Posterior, patients: pd.DataFrame) -> dict[str, float]:
    odds_ratio = posterior.sample(20_000)["treatment"].exp()
    return {
        "patients": len(patients),
        "cases": int(patients["pancreatitis"].sum()),
        "odds ratio": odds_ratio.median().item(),
        "5%": odds_ratio.quantile(0.05).item(),
        "95%": odds_ratio.quantile(0.95).item(),
        "P(protects)": (odds_ratio < 1).double().mean().item(),
    }


def compare(together: pyrofed.Posterior, hospitals: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """What each hospital can say of the treatment alone, and what they can say together."""
    effects = {}
    for name, patients in hospitals.items():
        alone = pyrofed.fit(pancreatitis.model, {name: patients}, progress=False)
        effects[f"{name} alone"] = treatment_effect(alone, patients)
    effects["together"] = treatment_effect(together, pd.concat(hospitals))
    return pd.DataFrame.from_dict(effects, orient="index")


def main() -> None:
    hospitals = pancreatitis.load_clients()
    print("Does indomethacin prevent pancreatitis? (Elmunzer et al., 2012)\n")
    together = pyrofed.fit(pancreatitis.model, hospitals, progress=False)
    print(together.summary().round(3))
    history = together.history
    print(
        f"\n{len(hospitals)} hospitals, {len(history)} exchanges, "
        f"{history['bytes_up'].sum() / 1000:.0f} kB sent to the server, "
        f"{history['seconds'].sum():.2f} s.\n"
    )
    print(compare(together, hospitals).round(3))


if __name__ == "__main__":
    main()
