"""What the layer's messages say of an application's objects. Nothing here talks back."""
