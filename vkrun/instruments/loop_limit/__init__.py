"""All that deals with a driver which silently stops long loops."""
