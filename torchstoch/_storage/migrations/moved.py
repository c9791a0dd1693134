"""Where the classes that the pickles of earlier releases name are now. Paths start below `torchstoch`."""

# An old module, or one class of it after a colon, and its place today. A class's own row comes before its module's.
MOVED: dict[str, str] = {
    "_backends.units": "_units.gaussian",
    "linear._low_rank:LowRank": "linear._modules:LowRank",
    "nn._belief_net:Imputation": "nn._imputation:Imputation",
    "nn._classifier:_Standardise": "_units.gaussian:_Standardise",
}
