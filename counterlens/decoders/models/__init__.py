"""What differs between model families: their adapters for the paged core, and the sizing of their images."""
