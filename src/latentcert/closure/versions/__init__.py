"""What each method version of closure fits and checks. A version overrides only what it changes."""
