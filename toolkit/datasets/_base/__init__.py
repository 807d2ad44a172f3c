"""What every part needs: a sequence and its types, errors, and checks of options."""
