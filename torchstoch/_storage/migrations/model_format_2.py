"""The migration of models and of `fit`'s checkpoints from format 2."""

from ..archives import Contents


def migrate_from_format_2(contents: Contents) -> Contents:
    """Format 2 keeps no log Z, and its schemas have no rules. Their columns lack only fields that have defaults."""
    schema = contents.get("schema")
    return contents | {"log_partition": None, "schema": schema and schema | {"rules": ()}}
