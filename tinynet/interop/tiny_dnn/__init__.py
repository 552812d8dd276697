"""Reading tiny-dnn's files: `parser` decodes a model, `importer` builds it, and `weights` fills in its weights."""
