"""The model classes that users build."""
