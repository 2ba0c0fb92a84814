"""Running an application under the layer, and talking to that."""
