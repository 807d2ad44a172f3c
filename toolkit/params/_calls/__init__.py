"""Whole trees of calls: checking, overriding and building them."""
