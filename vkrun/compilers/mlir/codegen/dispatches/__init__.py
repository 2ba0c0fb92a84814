"""From a `DispatchGraph` to code: a kernel for each region, and the steps that launch them."""
