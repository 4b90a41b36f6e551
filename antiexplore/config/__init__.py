"""Config schema, and the resolution of flags, YAML files and presets into configs. Does not import torch."""
