"""Using a trained model: predicting, generating and exporting. Nothing here builds an optimizer."""
