"""Users' arrays, frames and files go in, and rows come out."""
