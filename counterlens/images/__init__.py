"""Image loading, transforms and bounding boxes."""
