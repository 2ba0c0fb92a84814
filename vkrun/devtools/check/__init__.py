"""Running the launches of a device, or of a case, under the sanitizer."""
