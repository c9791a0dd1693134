"""The migration of models and of `fit`'s checkpoints from format 2."""

from ..archives import Contents
from .training_states import migrate_fit_state


def migrate_from_format_2(contents: Contents) -> Contents:
    """Format 2 keeps no log Z, and its schemas have no rules. Their columns lack only fields that have defaults."""
    schema = contents.get("schema")
    training = contents["training"]
    if training is not None and contents["kind"] != "SigmoidBeliefNet":
        contents = contents | {"training": training | {"state": migrate_fit_state(training["state"])}}
    return contents | {"log_partition": None, "schema": schema and schema | {"rules": ()}}
