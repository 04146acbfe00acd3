"""Scene graphs and knowledge for source images."""
