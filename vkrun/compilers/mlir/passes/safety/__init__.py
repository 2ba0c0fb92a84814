"""Passes that turn undefined behaviour into a defined result, a failed call or an error."""
