"""Opens and runs exports. No reader imports a writer."""
