"""The activation and weight quantizers, and their arithmetic."""
