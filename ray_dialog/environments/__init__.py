"""The policy's counterpart in a dialog: the user, and any tools or database."""
