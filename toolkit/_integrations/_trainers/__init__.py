"""Trainers whose loops join a run: Hugging Face's and Lightning's."""
