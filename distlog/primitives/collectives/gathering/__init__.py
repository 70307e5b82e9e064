"""The parts of `gather`: from nested data to bytes, and back."""
