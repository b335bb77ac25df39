"""The tokenizer as a `tokenizer.json`, which the `tokenizers` library loads where OpenVINO cannot be installed."""
