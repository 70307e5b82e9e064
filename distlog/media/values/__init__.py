"""The caller's data and options, checked and converted with no wait and little device memory."""
