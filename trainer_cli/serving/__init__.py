"""The HTTP server of `trainer serve`. Domains add their routes through their manifests."""
