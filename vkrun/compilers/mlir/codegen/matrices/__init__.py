"""The `gpu.subgroup_mma_*` ops, as cooperative matrices or as plain arithmetic."""
