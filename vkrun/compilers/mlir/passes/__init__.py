"""The rewrites between a parsed file and its dispatches. `pipelines` lists them in order."""
