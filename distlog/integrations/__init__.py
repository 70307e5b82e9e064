"""Adapters for Lightning Fabric and for models that draw their own samples."""
