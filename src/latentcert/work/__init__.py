"""The one `map`, with its cache, workers and progress, and the shape of a certificate's work."""
