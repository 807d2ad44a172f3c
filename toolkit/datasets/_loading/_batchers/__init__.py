"""Batchers: which sequences share a batch, decided from lengths, and how they are laid out."""
