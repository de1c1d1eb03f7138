"""`optimize`: puts compiled code behind the methods of a model, which stays the model that it was."""
