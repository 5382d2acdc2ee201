"""Size limits on a spec, far above real models, that bound the time and memory to load it."""

MAX_SPEC_BYTES = 200_000
MAX_NESTING = 20  # of YAML mappings and lists
MAX_ALIASES = 1_000
MAX_VALUES = 50_000  # YAML values, with aliases expanded
MAX_NAME_LENGTH = 64
MAX_FILE_NAME_BYTES = 200
MAX_EXPRESSION_DEPTH = 100
MAX_EXPANDED_DEPTH = 200  # of an expression with its equations inlined
MAX_EXPANDED_TERMS = 100_000
MAX_VARIANTS = 1_000
MAX_COMPARTMENTS = 100  # transit compartments included
MAX_EFFECTS = 100
MAX_CLASSES = 10
