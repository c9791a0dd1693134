"""Where the classes that the pickles of earlier releases name are now. Paths start below `torchstoch`."""

# An old module, or one class of it after a colon, and its place today. A class's own row comes before its module's.
MOVED: dict[str, str] = {
    "_backends.units": "_units.gaussian",
    "linear._low_rank:LowRank": "linear._modules:LowRank",
    "nn._belief_net:Imputation": "nn._imputation:Imputation",
    "_data.scales": "_data.columns.scales",
    "_data.schema": "_data.columns.schema",
    "nn._classifier:_Standardise": "_units.gaussian:_Standardise",
    "optim._auto_sgd": "optim._rules.auto_sgd",
    "optim._averages": "optim._averaging.averages",
    "optim._centered_adam": "optim._rules.centered_adam",
    "optim._post_hoc": "optim._averaging.post_hoc",
    "optim._saga": "optim._rules.saga",
    "optim._sgd": "optim._rules.sgd",
    "optim._sgld": "optim._rules.sgld",
    "optim._svrg": "optim._rules.svrg",
}
