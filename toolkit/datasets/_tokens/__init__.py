"""Files of token ids, as language models are pretrained on."""
