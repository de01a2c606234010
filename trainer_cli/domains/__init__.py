"""One package for each data modality. The core accesses them only through their manifests."""
