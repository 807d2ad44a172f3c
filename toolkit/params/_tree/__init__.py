"""The tree's state: nodes, keys, references and origins."""
