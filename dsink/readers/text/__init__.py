"""Tables saved as text."""
