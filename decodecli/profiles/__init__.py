"""YAML files, mappings and flags to checked profiles. Nothing here needs a model."""
