"""The tokenizer and the detokenizer as OpenVINO models."""
