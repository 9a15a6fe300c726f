"""The options that several commands share."""

from typing import Annotated

import typer

LocalOption = Annotated[
    list[str] | None,
    typer.Option(metavar="SITE", help="A latent site of which each client has its own copy."),
]
RoundsOption = Annotated[
    int | None, typer.Option(metavar="N", help="A budget, in place of running to convergence.")
]
SeedOption = Annotated[int, typer.Option(metavar="N", help="The same seed, the same result.")]
CoupledRowsOption = Annotated[
    bool, typer.Option("--coupled-rows", help="Let a row's likelihood depend on other rows.")
]
DeviceOption = Annotated[str | None, typer.Option(metavar="NAME", help="Such as cuda.")]
JsonOption = Annotated[
    bool, typer.Option("--json", help="Print each scalar's mean and sd as JSON.")
]
ExpOption = Annotated[
    bool, typer.Option("--exp", help="Show the coefficients as odds, rate or hazard ratios.")
]
ProbOption = Annotated[
    float | None,
    typer.Option("--prob", metavar="P", help="The intervals' probability. The default is 0.9."),
]
ExchangeOption = Annotated[
    str | None,
    typer.Option(
        metavar="PLACE", help="The exchange folder as this machine sees it, if not as invited."
    ),
]
